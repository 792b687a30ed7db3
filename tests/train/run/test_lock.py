import time

import pytest

from conf.errors import InputError
from train.run import lock
from train.run.folder import RunFolder


@pytest.mark.parametrize("where", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_second_command_is_refused_until_the_first_ends_or_its_lock_runs_out(where, tmp_path, request, monkeypatch):
    run = RunFolder(f"{request.getfixturevalue('s3')}/locked-run" if where == "s3" else str(tmp_path))
    for _ in range(2):
        with (
            lock.only_trainer(run),
            pytest.raises(InputError, match="Another command is training"),
            lock.only_trainer(run),
        ):
            pass
    if where == "s3":
        (killed := run / ".locks" / "3").write_text(str(time.time() - 1))
        with lock.only_trainer(run):
            monkeypatch.setattr(killed.fs, "find", lambda _: [killed.path])  # as a rival listed them a moment earlier
            with pytest.raises(InputError, match="Another command is training"), lock.only_trainer(run):
                pass
