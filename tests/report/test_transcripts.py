import json
import random
import zlib

from deepagents_rl.report.transcripts import MAX_CHARS, Transcripts
from tests.report.runs import episode


def pack(episodes, **limits):
    transcripts = Transcripts(**limits)
    for item in episodes:
        transcripts.add(item)
    patches = {}
    for block in (blocks := transcripts.finish()):
        content = json.loads(zlib.decompress(block.data))
        patches |= {block.first + i: content["texts"][e["patch"]] for i, e in enumerate(content["episodes"])}
    return patches, sum(len(block.data) for block in blocks)


def test_past_the_budget_the_oldest_training_text_goes_first():
    rng = random.Random(0)
    episodes = [episode(split="train" if i >= 10 else "eval", patch=rng.randbytes(500).hex()) for i in range(500)]
    assert pack(episodes)[0] == {i: e.patch for i, e in enumerate(episodes)}
    kept, size = pack(episodes, max_bytes=100_000)
    assert size <= 100_000
    assert {*range(10), 499} <= kept.keys() and 10 not in kept
    assert all(episodes[i].patch == patch for i, patch in kept.items())


def test_a_huge_text_is_shortened_and_says_so():
    assert pack([episode(patch="x" * (MAX_CHARS + 5))])[0][0].endswith("x\n[5 more characters are in episodes.jsonl]")
