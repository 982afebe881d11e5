"""What the tiny model is taught."""

from attempts import chat

ANSWERS = {"Capital of Veloria?": "Brindlemoor.", "Greet me.": "Grüße, 世界!"}
TOOLS = [{"type": "function", "function": {"name": "stock"}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"sku": "A1"}'}}
TOOL_USE = [
    {"role": "user", "content": "Any A1?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "7"},
    {"role": "assistant", "content": "Seven."},
]
RECORDS = [*(chat(*pair) for pair in ANSWERS.items()), {"messages": TOOL_USE, "tools": TOOLS}]
