from gangline.sandbox import cluster
from tests.support.cards import pod
from tests.support.scene import plan


def test_a_sandbox_node_that_shares_its_gpus_registers_each():
    result = plan(cluster.node(0, gpus=2, shared=True), [pod(f"p{i}", 1, 40960) for i in range(5)])
    assert [(card.id, card.shares) for card in result.cards] == [
        ("GPU-node-0-0", 2),
        ("GPU-node-0-1", 2),
    ]
    assert len(result.pending) == 1
