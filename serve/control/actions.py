"""What an operator can do to a rollout, and the table of all actions that commands and routes share."""

import contextlib
import time

from conf.errors import CheckError
from conf.load import NAME
from registry.store import UnknownSubmissionError
from registry.submission import Cause, Status, Submission
from serve.control import applications
from serve.control.fleet import Action, Fleet, WrongStatusError
from serve.policy import rollouts
from serve.policy.routing import replaced_by


def complete_rollout(fleet: Fleet, canary: Submission, by_hand: bool = False) -> bool:
    """Gives a canary its full weight, and retires what it replaces. If it is not live, returns False instead."""
    with fleet.naming(canary.name):
        current = fleet.registry.get(canary.id)
        if not current.is_canary or (current.is_paused and not by_hand):
            return True
        if not fleet.removals.live([current]):
            return False
        replaced = replaced_by(current, fleet.registry.find([Status.DEPLOYED], canary.name))
        for old in replaced:
            if by_hand:
                fleet.registry.move(old.id, Status.INACTIVE, rollouts.replaced_reason(canary))
            else:
                fleet.removals.remove_while_naming(old, Cause.REPLACED, rollouts.replaced_reason(canary))
        fleet.registry.update(canary.id, is_paused=False)
        set_weight(fleet, current, 1.0)
    for old in replaced if by_hand else ():
        with fleet.lock(old.id):
            fleet.clean_up(old.id)
    return True


def set_weight(fleet: Fleet, canary: Submission, ramp: float) -> None:
    fleet.registry.update(canary.id, ramp=ramp, ramped_at=time.time())
    fleet.registry.log(canary.id, "rollout", "ramp", f"Its weight is {ramp:g}.", figures={"ramp": ramp})
    if Cause.ROLLOUT in canary.flags:
        fleet.registry.flag(canary.id, Cause.ROLLOUT, None)


def promote(fleet: Fleet, id: str) -> Submission:
    if not complete_rollout(fleet, _deployed(fleet, id, "promoted"), by_hand=True):
        raise CheckError(f"{id} has no healthy replica that answers, so it was not promoted.")
    applications.ask_gateway("refresh")
    return fleet.registry.get(id)


def pause(fleet: Fleet, id: str) -> Submission:
    with fleet.naming(fleet.registry.get(id).name):
        if not (submission := _deployed(fleet, id, "paused")).is_canary:
            raise WrongStatusError(f"{id} has its full weight, so it has no rollout to pause.")
        if not submission.is_paused:
            fleet.registry.update(id, is_paused=True)
            fleet.registry.log(id, "rollout", "paused", f"Its rollout is paused at a weight of {submission.ramp:g}.")
    return fleet.registry.get(id)


def resume(fleet: Fleet, id: str) -> Submission:
    if _deployed(fleet, id, "resumed").is_paused:
        fleet.registry.update(id, is_paused=False, ramped_at=time.time())
        fleet.registry.log(id, "rollout", "resumed", "Its rollout goes on.")
    return fleet.registry.get(id)


def rollback(fleet: Fleet, name: str) -> Submission:
    """Returns a name to its earlier model, which answers before the new one stops. Returns that earlier one."""
    registry = fleet.registry
    if not (named := registry.find(name=name) if NAME.fullmatch(name) else []):
        raise UnknownSubmissionError(f"There is no model {name[:80]!r}: `seatrial status` lists the submissions.")
    inactive = [s.id for s in named if s.status == Status.INACTIVE]
    once_deployed = {
        id for id in inactive if any(event.name == Status.DEPLOYED for event in registry.events(id, most=0))
    }
    new, old = rollouts.rollback(named, once_deployed)
    if not old:
        problem = "no earlier submission is stored" if new else "none of its submissions is deployed"
        raise WrongStatusError(f"{name} cannot be rolled back: {problem}.")
    stopped = ", ".join(submission.id for submission in new)
    with contextlib.ExitStack() as stack:
        for submission in sorted([*old, *new], key=lambda s: s.id):
            stack.enter_context(fleet.lock(submission.id))
            stack.callback(fleet.clean_up, submission.id)
        if applications.is_supervised():
            for submission in (s for s in old if s.status == Status.INACTIVE):
                with fleet.stage(submission.id, "deploy"):
                    fleet.hosting.ensure(submission)
        with fleet.naming(name):
            if any(registry.get(s.id).changed_at != s.changed_at for s in [*old, *new]):
                raise CheckError(f"The submissions of {name} changed meanwhile, so nothing was rolled back.")
            if not (live := fleet.removals.live(old)):
                raise CheckError(f"{old[0].id} has no healthy replica that answers, so {stopped} stays deployed.")
            for submission in live:
                registry.move(submission.id, Status.DEPLOYED, f"Restored by a rollback from {stopped}.", ramp=1.0)
            for submission in new:
                registry.move(submission.id, Status.INACTIVE, f"Rolled back by hand, to {live[0].id}.")
    return registry.get(live[0].id)


def _deployed(fleet: Fleet, id: str, action: str) -> Submission:
    if (submission := fleet.registry.get(id)).status != Status.DEPLOYED:
        raise WrongStatusError.of(submission, action)
    return submission


ACTIONS: dict[str, Action] = {
    action.__name__: action
    for action in (Fleet.stress, Fleet.deactivate, Fleet.redeploy, Fleet.teardown, promote, pause, resume, rollback)
}
