from benchmarks.operations import count_operations


def test_a_gpus_operations_follow_the_depth_of_the_tree_and_not_its_width():
    counts = count_operations("qwen3.5-4b")
    assert 32 * 10 < counts["ticket"] <= 3000
    assert max(counts.values()) <= 1.5 * counts["ticket"]
