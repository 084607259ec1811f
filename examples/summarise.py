"""Summarises a UTF-8 file of texts, one a line, and writes one summary a line. Blank lines are skipped.

    python examples/summarise.py reviews.txt summaries.txt

Needs `transformers`. It takes a chat model, or an encoder-decoder that is trained to summarise. The lines that know of
gapless are `gl.freeze` and `gl.generate`.
"""

import argparse
from pathlib import Path

import transformers

import gapless as gl

REQUEST = "Summarise this text in one sentence.\n\n"


def read_texts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8. Save it as UTF-8.") from None
    return [line.strip() for line in lines if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()

    texts, tokenizer = read_texts(arguments.texts), transformers.AutoTokenizer.from_pretrained(arguments.model)
    if transformers.AutoConfig.from_pretrained(arguments.model).is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(arguments.model)
        prompts = [tokenizer(text)["input_ids"] for text in texts]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
        chats = [[{"role": "user", "content": REQUEST + text}] for text in texts]
        prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]

    with arguments.out.open("a", encoding="utf-8") as file:  # a bad path fails now, and an old file stays until the end
        summaries = gl.generate(gl.freeze(model), prompts, max_new_tokens=arguments.max_new_tokens)
        file.truncate(0)
        for tokens in summaries:
            print(*tokenizer.decode(tokens, skip_special_tokens=True).split(), file=file)
    print(f"wrote {len(summaries)} summaries to {arguments.out}")


if __name__ == "__main__":
    main()
