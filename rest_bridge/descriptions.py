"""What the OpenAPI document says about each field. The formats share most of their names."""

from scorer_service.formats.json_bodies import Json

CONTENT = "A string, or a JSON object or array."
FIELDS = {
    "answers": "One for each question.",
    "arguments": "What the tool was called with.",
    "call_id": "Ties a tool's output to its call.",
    "chat_template_kwargs": "Accepted only where it turns thinking off, as it always is.",
    "choice": "The likeliest option; of equals, the first listed.",
    "choices": "2 to 255 options.",
    "completion_tokens": "Always 0: nothing is generated.",
    "confidence": "(n * highest probability - 1) / (n - 1) for n options, from 0 to 1.",
    "content": "A text, or a list of parts.",
    "data": "A JSON object or array for the model to read.",
    "description": "What it means. The model reads it.",
    "enable_thinking": "Thinking is always off.",
    "false": "When the answer is no.",
    "id": "Yours. The model never sees it.",
    "images": "Must be empty: this service reads text only.",
    "input": "What the questions are about.",
    "input_tokens": "The tokens of all prompts, the state counted once for each question.",
    "input_tokens_details": "Always zeros: usage does not depend on the cache.",
    "instructions": "What to decide.",
    "label": "The level's name.",
    "label_mass": "The model's probability on the labels, out of its whole vocabulary.",
    "label_token_ids": "Each option's token, where all labels are one token long.",
    "legend": "The levels as they were sent, by zero-based index.",
    "levels": "2 to 10, from low to high.",
    "model": "The served model's id. A request may also use an alias, such as `default`.",
    "name": "Yours, returned unchanged.",
    "namespace": "The group that the tool belongs to.",
    "no": "When the answer is no.",
    "noul": "The probability of yes.",
    "object": "Always `decisions`.",
    "options": "2 to 255, with names that differ by more than case and spaces.",
    "output": "What the tool returned.",
    "output_tokens": "Always 0: nothing is generated.",
    "output_tokens_details": "Always zeros.",
    "phase": "Accepted, and without effect.",
    "probabilities": "Of each option or level. They sum to 1.",
    "probability": "From 0 to 1.",
    "prompt_cache_breakpoint": "Accepted, and without effect.",
    "prompt_cache_key": "Accepted, and without effect.",
    "prompt_cache_options": "Accepted, and without effect.",
    "prompt_format_version": "The version of the prompt's wording. Only 1 exists.",
    "prompt_token_ids": "The first prompt. It spells out the input, so keep it out of logs.",
    "prompt_tokens": "The tokens of all prompts, the input counted once for each question.",
    "question": f"What to decide. {CONTENT}",
    "questions": "They are answered apart: none sees another.",
    "refusal": "The text with which an assistant refused.",
    "return_prompt_token_ids": "Adds each prompt's token ids to its answer.",
    "role": "Who wrote it. The model reads this as data, never as a turn of its own chat.",
    "safety_identifier": "Accepted, and without effect.",
    "score": "The probability-weighted mean of the zero-based levels.",
    "state": f"What the questions are about. {CONTENT}",
    "status": "Shown to the model as data.",
    "temperature": "Above 0; default 1. Higher makes the probabilities flatter.",
    "text": "For the model to read.",
    "thinking_mode": "Thinking is always off.",
    "total_tokens": "The same as the tokens of the prompts.",
    "true": "When the answer is yes.",
    "type": "Says which of the shapes this is.",
    "usage": "What the request counted as.",
    "value": "The option as it was sent, or a level's zero-based index.",
    "yes": "When the answer is yes.",
}
IN_ONE_SHAPE = {
    ("ChoiceQuestion", "criteria"): "1 to 255 option names, each with a description or null.",
    ("NoulQuestion", "criteria"): "What yes and no mean. It may be left out.",
    ("ScoreQuestion", "criteria"): "1 to 10 levels, from low to high.",
    ("PredicateResult", "probability"): "The probability of yes.",
    ("ToolCall", "name"): "The tool's name.",
    ("ToolCall", "input"): "What a custom tool was called with.",
}


def describe(schemas: Json) -> Json:
    for name, schema in schemas.items():
        for field, described in schema["properties"].items():
            if "description" not in described:
                described["description"] = IN_ONE_SHAPE.get((name, field)) or FIELDS[field]
    return schemas
