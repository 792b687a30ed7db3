import subprocess
import sys

from conf import logs

WRITER = """
import logging, os, pathlib, sys
from conf import logs

logs.FILE_BYTES, logs.TOTAL_BYTES = 2000, 6000
logs.keep_log(pathlib.Path(sys.argv[1]), sys.argv[2])
log = logging.getLogger("seatrial")
exec(sys.argv[3])
"""


def write(home, source, code):
    subprocess.run([sys.executable, "-c", WRITER, home, source, code], capture_output=True)


def test_logs_rotate_within_their_limit_and_keep_the_newest_lines_in_order(home):
    for source in ("one", "two", "three", "four"):
        write(home, source, "for number in range(200): log.info(f'line {number}')")
    numbers = [int(line.split()[-1]) for line in logs.Reader(home, ("four",))()]
    assert numbers == list(range(numbers[0], 200))
    assert sum(path.stat().st_size for path in (home / "logs").iterdir()) <= 6000 + 2000
    assert logs.Reader(home, (" one:",))() == []


def test_a_crash_leaves_its_stack_and_a_reader_gets_each_line_once(home, command):
    read = logs.Reader(home)
    write(home, "gateway", r"log.warning('first\nsecond \x1b[2J')")
    assert [line.split(" ", 1)[1] for line in read()[1:]] == ["WARNING gateway: first", "WARNING gateway: second ?[2J"]
    write(home, "replica", "os.abort()")
    assert ("CRITICAL replica: Fatal Python error: Aborted" in "".join(new := read()), read()) == (True, [])
    assert command("logs", "--lines", 2).data["lines"] == new[-2:]
    assert command("logs", "no-such-id").exit_status == 2
