"""Reading verdicts. The cases are model-labelled."""

import pytest

from brain.parsing import parse_approval


@pytest.mark.parametrize(
    "text",
    [
        "✅ Approved!",
        '"APPROVED"',
        "[APPROVED]",
        "APPROVED: true",
        "Approved: yes",
        "APPROVED The answer is correct.",
        "The draft is good and is approved.",
        "APPROVED - no changes needed",
        "APPROVED: No issues found.",
        "Approved with no changes.",
        "I don't see any errors. APPROVED",
        "The revised draft fixes the errors.\r\n\r\nAPPROVED",
        "Clear and correct, so I approve.",
        "I approve this draft.",
        "The answer is approved.",
        "Looks good to me.",
        "Fine work.\n## Verdict\n**APPROVED**\nIt is clear. It is short. It is right.",
        "Verdict：APPROVED。",
        "<verdict>accept</verdict>",
        "```json\n{'approved': True, 'feedback': 'was not acceptable before'}\n```",
        '{"verdict": "APPROVED"}',
        '{"review": {"is_approved": "yes"}}',
        "<think>Not approved?</think>APPROVED",
    ],
)
def test_a_plain_approval_counts(text):
    assert parse_approval(text) is True


@pytest.mark.parametrize(
    "text",
    [
        "NOT_APPROVED",
        "Not\nAPPROVED",
        "**Not** approved",
        "Disapproved",
        "APPROVED?",
        "Approved? No.",
        "Approved: no",
        "APPROVED: 0",
        "Approved: N",
        "Approved - needs a source",
        "APPROVED\nThe total should be 12.",
        "I do not think so. The word is\nAPPROVED",
        "APPROVED:",
        "APPROVED:\nfalse",
        "APPROVED / REJECTED",
        "APPROVED if you add a source",
        "APPROVED, but fix the total",
        "APPROVED (pending changes)",
        "Approved with changes",
        "Conditionally approved",
        "APPROVED\nHowever, the total is wrong.",
        "APPROVED\n\nVerdict: needs a source",
        "If you fix the total, I approve.",
        "I would approve this.",
        "I accept that it is hard.",
        "Approved vendors are missing.",
        "Clarity: approved\nFacts: weak",
        'The draft says "APPROVED".',
        "The tool's result reads:\nAPPROVED",
        "> APPROVED\nThat is the author's claim.",
        "~~APPROVED~~",
        "- [ ] Approved",
        "❌ Approved",
        "<think>APPROVED",
        '{"approved": true, "feedback": "but',
        '{"approved": true, "verdict": "revise"}',
        '{"approved": false, "style": {"approved": true}}',
        '{"approved": null}',
        '{"feedback": "APPROVED"}',
        '{"approved": false}\nAPPROVED',
        'Reply with {"approved": true} if it is good.',
        pytest.param("APPROVED\n" + "Good. " * 50_000, id="too long to check"),
        "The total is wrong. The rest is approved.",
    ],
)
def test_anything_in_doubt_is_not_an_approval(text):
    assert parse_approval(text) is False
