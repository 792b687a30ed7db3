import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.schedules import run

COUNTS = (
    "broken_canaries",
    "broken_canaries_kept",
    "broken_incumbents",
    "broken_incumbents_kept",
    "rollouts_unfinished",
    "left_without_a_healthy_one",
)

if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(run, range(int(sys.argv[1])), chunksize=10))
    for result in results:
        kept = result.broken_canaries_kept or result.broken_incumbents_kept
        if result.healthy_removed or kept or result.rollouts_unfinished or result.left_without_a_healthy_one:
            print(result)
    print(f"schedules: {len(results)}")
    print(f"with a healthy submission removed: {sum(bool(result.healthy_removed) for result in results)}")
    for name in COUNTS:
        print(f"{name.replace('_', ' ')}: {sum(getattr(result, name) for result in results)}")
    times = [result.seconds_to_roll_back for result in results if result.seconds_to_roll_back is not None]
    print(f"seconds to roll back: median {statistics.median(times):.0f}, most {max(times):.0f}")
