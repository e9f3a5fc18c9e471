"""A small language model, its tokenizer, and chat templates in the styles of several families."""

import json

import numpy as np
import onnx
import tokenizers

from tests.support.graphs import parse

SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "[INST]", "[/INST]", "<|end|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>"),
]
VOCABULARY = 320

# « and » stand where a template with marks has {% generation %} and its end.
_EACH = "{% for m in messages %}"
_ANSWER = "{% if m.role == 'assistant' %}«BODY»{% else %}BODY{% endif %}"
TEMPLATES = {
    "chatml": (
        "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        + _EACH
        + "<|im_start|>{{ m.role + '\n' }}"
        + _ANSWER.replace(
            "BODY",
            "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
            "{{ '<|im_end|>\n' }}",
        )
        + "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "headers": (
        "{{ bos_token }}In {{ strftime_now('%Y') }}"
        + _EACH
        + "<|start_header_id|>{{ m.role }}{{ '<|end_header_id|>\n\n' }}"
        + _ANSWER.replace("BODY", "{{ m.content | trim }}<|eot_id|>")
        + "{% endfor %}{% if add_generation_prompt %}"
        "<|start_header_id|>assistant{{ '<|end_header_id|>\n\n' }}{% endif %}"
    ),
    "turns": (
        "{{ bos_token }}" + _EACH + "{% if m.role == 'system' %}{% continue %}{% endif %}"
        "{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('In turn') }}{% endif %}"
        "<start_of_turn>{{ 'user\n' if m.role == 'user' else 'model\n' }}"
        "{% if loop.previtem and loop.previtem.role == 'system' %}{{ loop.previtem.content }} {% endif %}"
        + _ANSWER.replace("BODY", "{{ m.content | trim }}{{ '<end_of_turn>\n' }}")
        + "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
    ),
    # The system's message moves to the last question.
    "instructions": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}« {{ m.content | trim }}{{ eos_token }}»{% endif %}{% endfor %}"
    ),
    # Only the last answer keeps its thoughts.
    "thinking": (
        _EACH + "<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}«"
        "{% set parts = m.content.split('</think>') %}"
        "{% if loop.last %}<think>{{ parts[:-1] | join | replace('<think>', '') }}</think>{% endif %}"
        "{{ parts[-1] }}{{ '<|im_end|>\n' }}»{% else %}{{ m.content }}{{ '<|im_end|>\n' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "closing": (
        _EACH
        + "{{ m.role }}:"
        + _ANSWER.replace("BODY", " {{ m.content }}<|end|>")
        + "{% endfor %}{% if add_generation_prompt %}assistant:{% else %}«{{ eos_token }}»{% endif %}"
    ),
    "always prompting": (
        _EACH
        + "<|start_header_id|>{{ m.role }}<|end_header_id|>"
        + _ANSWER.replace("BODY", "{{ m.content }}<|eot_id|>")
        + "{% endfor %}<|start_header_id|>assistant<|end_header_id|>"
    ),
}

FACTS = {"Sky?": "blue", "Grass?": "green", "Snow?": "white"}


def template_of(name, is_marked=False):
    start, end = ("{% generation %}", "{% endgeneration %}") if is_marked else ("", "")
    return TEMPLATES[name].replace("«", start).replace("»", end)


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[n % len(roles)], "content": content} for n, content in enumerate(contents)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def write_tokenizer(folder, template=None, **config):
    """Byte-level, with a few merges. It puts <s> before a plain text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        ["user", "assistant", "\n\n", " the answer", *FACTS, *FACTS.values()], trainer
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(5)  # As some files were saved.
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


def language_model(shape="batch, time", vocabulary=VOCABULARY):
    """Each token sees itself and the sum of those up to it."""
    model = parse(
        f"""g (int64[{shape}] input_ids) => (float[{shape}, {vocabulary}] logits) <int64 one = {{1}}> {{
            own = Gather(embedding, input_ids) past = CumSum(own, one) both = Concat<axis = 2>(own, past)
            mixed = MatMul(both, up_proj) t = Tanh(mixed) logits = MatMul(t, head)
        }}"""
    )
    random = np.random.default_rng(0)
    for name, dims in (("embedding", (vocabulary, 16)), ("up_proj", (32, 32)), ("head", (32, vocabulary))):
        values = random.normal(0, 0.2, dims).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def write_chat_examples(folder):
    """Small stand-ins for the files that the manual names."""
    onnx.save(language_model(), write_tokenizer(folder / "smollm2", template_of("chatml")) / "model.onnx")
    write_lines(folder / "chats.jsonl", [{"messages": chat(*fact)} for fact in FACTS.items()])
