"""The data of finetune.py: JSON lines, each with a question and an answer."""

import json
from codecs import BOM_UTF8

KEYS = ("question", "answer")
FORM = 'Write each line as {"question": "...", "answer": "..."}.'


def parse_fact(line):
    try:
        fact = json.loads(line.decode())
    except UnicodeDecodeError:
        raise ValueError("not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON, at column {error.colno}. {FORM}") from None
    if not isinstance(fact, dict):
        raise ValueError(f"not a JSON object. {FORM}")
    for key in KEYS:
        if key not in fact:
            raise ValueError(f'no "{key}". {FORM}')
        if not (isinstance(fact[key], str) and fact[key].strip()):
            raise ValueError(f'"{key}" is {json.dumps(fact[key]):.40}. Give it text, in quotes.')
    return tuple(fact[key] for key in KEYS)


def read_facts(path):
    try:
        lines = path.read_bytes().removeprefix(BOM_UTF8).splitlines()
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Give --data a file.") from None
    facts = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                facts.append(parse_fact(line))
        except ValueError as error:
            raise SystemExit(f"{path}, line {number}: {error}") from None
    if not facts:
        raise SystemExit(f"{path} is empty. Give it a line for each question and answer.")
    return facts
