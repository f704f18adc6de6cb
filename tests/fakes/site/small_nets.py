"""Nets that are fitted in a fraction of the time."""

from seer.training import chooser, timer


def shrink(assign):
    """`assign` is `setattr`, or a monkeypatch's."""
    for net in (chooser, timer):
        blocks = dict.fromkeys(net.SIZE.blocks, 1)
        assign(net, "SIZE", net.SIZE._replace(width=32, gates=16, blocks=blocks))
    assign(chooser, "BATCH_PER_PASS", 64)
    assign(timer, "BATCH_ROWS", 256)
    assign(timer, "MEMBERS", 2)
