# How Granite 3.1 answers: text, or one of two markers and then a JSON list of calls.
start_anchor: <|start_of_role|>assistant<|end_of_role|>
fields:
  content: {}
  tool_calls: {open: [<|tool_call|>, <tool_call>], content: json}
