"""Token ids and chat templates against AutoTokenizer. An error is a count of rows that differ."""

import itertools
import json
import random
import shutil

import numpy as np
import tokenizers
import transformers

from compare_transformers import Result
from singax.data.text import formats
from singax.data.text.chat import render_chats
from singax.data.text.choice import load_tokenizer
from singax.data.text.token_ids import TokenIds
from singax.data.text.tokenizer import split_text
from singax.pretrained.hub import Repository

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
ROBERTA, CHAT = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [
    *(GPT2, BERT, ROBERTA, CHAT, "HuggingFaceTB/SmolLM2-135M"),
    *("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
OLDER = {GPT2: ("vocab.json", "merges.txt"), ROBERTA: ("vocab.json", "merges.txt")}
SETTINGS = [
    (BERT, {"do_lower_case": False}),
    (BERT, {"strip_accents": False, "tokenize_chinese_chars": False}),
    (BERT, {"truncation_side": "left", "split_special_tokens": True}),
    (BERT, {"additional_special_tokens": ["<url>"]}),
    (GPT2, {"add_prefix_space": True, "pad_token": "<pad>"}),
    (GPT2, {"add_bos_token": True}),
    (ROBERTA, {"add_prefix_space": True}),
]
PIECES = [
    *("Hello", "the", "Naïve", "nai\u0308ve", "STRASSE", "İ", "don't", "1", "2024", "3.14", "½"),
    *(
        " ",
        " ",
        " ",
        "  ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\u00a0",
        "\u200b",
        "\u2028",
        "\0",
        "\ufffd",
    ),
    *("東京", "。", "हिन्दी", "مرحبا", "👩\u200d👩\u200d👧", "🙂", ".", ",", "?!", "x" * 120),
    *("[SEP]", "[MASK]", "<mask>", "</s>", "<pad>", "<|endoftext|>", "<|im_end|>", "<url>"),
]
RANDOM = random.Random(0)
TEXTS = ["", *PIECES, *("".join(RANDOM.choices(PIECES, k=n % 40)) for n in range(400))]
TEXTS += ["a long text. " * 3000]


def compare(folder):
    for name in MODELS:
        yield from same_ids(name, name)
    for name, files in OLDER.items():
        yield from same_ids(f"{name} without tokenizer.json", copied(name, folder, files, {}))
    for name, settings in SETTINGS:
        yield from same_ids(f"{name} with {settings}", copied(name, folder, [], settings))
    for settings in ({"legacy": True}, {"legacy": False}, {"add_prefix_space": False}):
        yield from same_ids(f"a small Llama 2 with {settings}", llama(folder, settings))
    yield from same_chats()


def llama(folder, settings):
    """A folder with a tokenizer that is built as Llama 2's is, and trained on a few of the texts."""
    shutil.rmtree(folder := folder / "model", ignore_errors=True)
    folder.mkdir()
    made = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, fuse_unk=True))
    # SentencePiece learns no token that joins a word and punctuation.
    splits = [tokenizers.pre_tokenizers.Metaspace(), tokenizers.pre_tokenizers.Punctuation()]
    made.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splits)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, show_progress=False
    )
    made.train_from_iterator(" ".join(TEXTS[:20]).split(), trainer)
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    made.normalizer, made.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)]
    )
    saved = json.loads(made.to_str())
    saved["added_tokens"] = saved["added_tokens"][:3]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    settings = {"tokenizer_class": "LlamaTokenizer"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def copied(name, folder, files, settings):
    """A folder with some of a model's files, and with changes to its tokenizer's settings."""
    shutil.rmtree(folder := folder / "model", ignore_errors=True)
    folder.mkdir()
    model = Repository(name)
    for file in ("config.json", *(files or formats.VOCABULARY_FILES[0])):
        shutil.copyfile(model.file(file), folder / file)
    stated = json.loads(model.file("tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(stated | settings))
    return folder


def same_ids(what, model):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(model), load_tokenizer(model)
    wrong = int(len(theirs) != ours.size) + int(theirs.eos_token_id not in (None, *ours.end_tokens))
    columns = [TEXTS], [TEXTS[1:], TEXTS[:0:-1]]
    for length, texts in itertools.product((9, 16, 512), columns):
        found = TokenIds(shape=(length,), tokenizer=ours).tokenize(np.array(texts, object).T)
        rows = np.arange(len(texts[0]))
        wanted = theirs(*texts, truncation=True, max_length=length, return_token_type_ids=True)
        for key, part in (("input_ids", "ids"), ("token_type_ids", "types")):
            pairs = zip(found.part(part)[rows], wanted[key], strict=True)
            wrong += sum(bool(ids) and row[row >= 0].tolist() != ids for row, ids in pairs)
    yield Result(f"{what}, texts and pairs", wrong, 0)
    text = " ".join(TEXTS[:-1])
    whole = theirs(text, add_special_tokens=False, verbose=False)["input_ids"]
    same = ours.encode_pieces(list(split_text(text, 5))).tolist() == whole
    yield Result(f"{what}, a text in pieces", int(not same), 0)


def same_chats():
    theirs, ours = transformers.AutoTokenizer.from_pretrained(CHAT), load_tokenizer(CHAT)
    roles = ["system", *["user", "assistant"] * 3]
    chats = [
        [{"role": role, "content": RANDOM.choice(TEXTS[:-1])} for role in roles[n % 2 : 2 + n % 6]]
        for n in range(60)
    ]
    encoding, wrong = TokenIds(shape=(8192,), tokenizer=ours, form="chats"), 0
    cells = np.fromiter(chats, object, len(chats))
    rows = encoding.tokenize(cells).ids[np.arange(len(chats))]
    for chat, (text, _), row in zip(chats, render_chats(ours, chats), rows, strict=True):
        prompt = chat[-1]["role"] != "assistant"
        wrong += text != theirs.apply_chat_template(
            chat, add_generation_prompt=prompt, tokenize=False
        )
        ids = theirs.apply_chat_template(chat, add_generation_prompt=prompt)["input_ids"]
        # The last end token is only predicted, and the line end after it is not needed.
        wrong += row[row >= 0].tolist() != (ids if prompt else ids[:-2])
    yield Result(f"{CHAT}, chats", wrong, 0)
