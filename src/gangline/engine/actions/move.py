"""Moves running pods to other nodes, for a gang that waits only because free cards are scattered.

Nothing is evicted unless a trial has placed the gang and the successor of every moved pod.
`upkeep/moves.py` then holds the successors' room.
"""

from gangline.engine.actions import preempt
from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.movable import Movable
from gangline.engine.actions.precedence import may_evict
from gangline.engine.actions.relocation import Relocation, is_scattered, relocations
from gangline.engine.actions.victims import OVERRUN
from gangline.engine.ledger.records import State
from gangline.model.reasons import ClusterEvent, Reason
from gangline.model.runs import Purpose

REASONS = Reason.NO_ROOM, Reason.TOPOLOGY


def run(attempt: Attempt) -> Decision | None:
    ledger, gang, decision = attempt.ledger, attempt.gang, attempt.decision
    if not ledger.rules(attempt.job.queue).defragment or gang.satisfied or attempt.unresolvable:
        return None
    topics = attempt.refusal.wake
    if not attempt.reservation and (plan := attempt.still_clearing()):
        return preempt.wait_for(attempt, plan, topics)
    if attempt.refusal.reason not in REASONS or not may_evict(gang):
        return None
    # Room that is too small for the gang may be just what a pod in its way needs.
    attempt.refusal = attempt.refusal.awaiting(ClusterEvent.VICTIMS)
    if not (is_scattered(gang) and (found := _find(attempt))):
        return None
    decision.purpose, decision.moves = Purpose.MOVE, found.destinations
    for info, booking in found.destinations.items():
        node = ledger.nodes.names[booking.row]
        decision.victims[info] = f"free cards are scattered, so it moves to node {node}"
        ledger.restate(info, State.RELEASING)
    return preempt.wait_for(attempt, found.plan, topics)


def _find(attempt: Attempt) -> Relocation | None:
    state, decision, now = attempt.state, attempt.decision, attempt.cycle.now
    if (free_at := state.moves.free_at(state.ledger, 1, now)) > now:
        decision.retry_at = min(decision.retry_at, free_at)
        return None
    state.running.refresh(attempt.cycle.budget)
    gang = attempt.looking_ahead
    movable = Movable(gang)
    retry_at = movable.next_chance
    if OVERRUN in movable.rank:
        find, taken, known = attempt.find_room_in_any_pool, attempt.passed, attempt.destinations
        for found in relocations(gang, movable, find, taken, known):
            if found.stuck:
                continue
            if not found.destinations:  # the pods that are leaving anyway will make room
                return None
            free_at = state.moves.free_at(state.ledger, len(found.destinations), now)
            if free_at <= now:
                return found
            retry_at = min(retry_at, free_at)
    decision.retry_at = min(decision.retry_at, retry_at)
    return None
