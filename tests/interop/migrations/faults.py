"""What goes wrong between the scripts' steps. Each fault takes the round, whose steps go on while the fault lasts."""

import random

from harness import rig


def kill_daemon(round_):
    round_.daemon.kill()
    round_.advance()
    round_.daemon = round_.lake.start()


def kill_connect(round_):
    """It stores its positions only every 15 s, and sends again all that followed."""
    # The positions must be past every change of type: see `Step.needs_empty_log`.
    for connector in round_.connectors:
        connector.catch_up()
    earlier = {connector: connector.stored_position() for connector in round_.connectors}
    for connector, position in earlier.items():
        connector.wait_for_position_after(position)
    for _ in range(2):
        round_.advance(holds=lambda step: step.needs_empty_log)
    rig("kill", "connect")
    round_.advance(holds=lambda step: step.needs_empty_log)
    rig("start", "connect")


def signal_snapshot(round_):
    # A snapshot gives Debezium the tables' present columns, with which it cannot read an older part of MySQL's log.
    for connector in round_.connectors:
        connector.catch_up()
        connector.ask_for_snapshot()
    write_during_snapshot(round_)


def remake_connectors(round_):
    """What is written while there is no connector reaches Kafka only as the new snapshot."""
    for connector in round_.connectors:
        connector.catch_up()
        connector.remove()
    round_.advance()
    for connector in round_.connectors:
        connector.create()
    write_during_snapshot(round_)


def write_during_snapshot(round_):
    """Debezium does not support migrations during a snapshot."""
    for _ in range(2):
        round_.advance(holds=lambda step: step.migrates)
    for connector in round_.connectors:
        connector.wait_for_snapshot()
        connector.catch_up()


FAULTS = [kill_daemon, kill_daemon, kill_connect, signal_snapshot, remake_connectors]
MOST_STEPS_IN_A_FAULT = 3


def plan(seed, steps):
    """The faults of a round, by the number of steps that come before each."""
    rng = random.Random(f"faults {seed}")
    faults = rng.sample(FAULTS, rng.randint(2, len(FAULTS)))
    # They come early, since a snapshot would also mend what the daemon has failed to heal before it.
    places = rng.sample(range(1, max(len(FAULTS) + 1, steps // 2)), len(faults))
    return dict(zip(places, faults, strict=True))
