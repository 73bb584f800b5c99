"""Finds reasoning and tool calls in the text that a model writes. Nothing here uses HTTP.

    reply_format = choose_format(tokenizer, chat_template, tool_call_parser, reasoning_parser)  # once for a model

    plan = plan_reply(reply_format, prompt, params, tools=tools, tool_choice=tool_choice)  # for each request
    ...  # generate with plan.params, which has the grammar, the stop tokens and the special tokens that are needed

    parser = plan.parser()  # for each choice
    delta = parser.feed(text, is_last=..., is_cut=...)  # .content, .reasoning and .tool_calls
    finish_reason = parser.finish_reason(output.finish_reason)

`prompt` is the text that the chat template wrote. A reply that isn't streamed is one `feed` of all the text, and the
deltas add up to that however the text is cut. Choosing and planning raise ValueError or TypeError for bad input, and
`feed` never raises, whatever the text.

transformers' streaming parser is not used: it needs a `response_template` for each model, and version 5.0 lacks it.
"""
