import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.grading.service.protocol import Job, JobRequest, Jobs, seal
from tests.grading.service.in_process import TASK, verdict_on


def test_no_flipped_bit_changes_a_reply_and_keeps_its_seal():
    body = Jobs(jobs=[Job(job_id="a1", state="done", verdict=verdict_on(TASK, "caf\udce9"))]).model_dump()
    sent = json.dumps(body | {"seal": seal(body, "token")}).encode()
    believed = []
    for place in range(len(sent)):
        for mask in (0, *(1 << bit for bit in range(8))):
            with suppress(ValueError):
                received = json.loads(sent[:place] + bytes([sent[place] ^ mask]) + sent[place + 1 :])
                if received.get("seal") == seal(received, "token"):
                    believed.append(received)
    assert len(believed) >= len(sent)
    assert all(received == json.loads(sent) for received in believed)


@given(st.binary())
def test_any_bytes_cross_the_wire_with_their_digest(patch):
    sent = JobRequest(instance_id="bug-1", model_patch=patch.decode(errors="surrogateescape"), timeout_s=5)
    received = JobRequest.model_validate(json.loads(sent.to_json()))
    assert received.model_patch.encode(errors="surrogateescape") == patch
    assert received.content_digest() == sent.content_digest()
