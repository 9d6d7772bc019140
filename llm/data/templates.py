"""Changes the chat template that a tokenizer carries into checkpoints and exports."""

import json
import logging
import re

from llm.data import chat
from llm.data.text import check_utf8, open_text
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.data.turns import PROBE, end_of_turn
from llm.errors import UserError
from llm.files import local_path

log = logging.getLogger(__name__)

_MARK = re.compile(r"<[|\uff5c][^<>]+>|<\w+_of_turn>")
_PLAIN_TEMPLATE = """\
{{ %s }}{%% for message in messages %%}
{{ '### ' + message.role | capitalize + '\\n' + message.content }}\
{{ %s if message.role == 'assistant' }}{{ '\\n\\n' }}\
{%% endfor %%}
{{ '### Assistant\\n' if add_generation_prompt }}"""


def give_template(tokenizer: Tokenizer, source: str | None) -> None:
    """From a file or from another model. By default a plain one, which needs no new tokens."""
    if source is None:
        marks = ("".join(map(tokenizer.token_of, n)) for n in (tokenizer.prefix, tokenizer.ending))
        template = _PLAIN_TEMPLATE % tuple(json.dumps(mark, ensure_ascii=False) for mark in marks)
    elif (path := local_path(source)).is_file():
        with open_text(path) as file:
            check_utf8(template := file.read(chat.MAX_LENGTH + 1), path, 1)
    elif path.suffix.lower() in (".jinja", ".j2", ".txt"):
        raise UserError(f"objective.chat_template: {source}: no such file")
    elif not (template := chat.template_of(load_tokenizer(source)) or ""):
        raise UserError(f"objective.chat_template: {source} has no chat template")
    remove_template(tokenizer)
    with tokenizer.editing("tokenizer_config.json") as settings:
        settings.setdefault("eos_token", tokenizer.eos_token)
        if tokenizer.prefix:
            settings.setdefault("bos_token", tokenizer.token_of(tokenizer.prefix[0]))
    tokenizer.companions["chat_template.jinja"] = template.encode()
    written = _MARK.findall(chat.render(tokenizer, PROBE))
    if missing := [mark for mark in written if tokenizer.id_of(mark) is None]:
        raise UserError(
            f"objective.chat_template writes {missing[0]}, which is no token of this model; "
            "leave it out, or take a template of the model's own family"
        )


def remove_template(tokenizer: Tokenizer) -> None:
    with tokenizer.editing("tokenizer_config.json") as settings:
        settings.pop("chat_template", None)
    tokenizer.companions.pop("chat_template.jinja", None)


def stop_at_end_of_turn(tokenizer: Tokenizer) -> None:
    """A base model's settings often lack the token with which its template ends a reply."""
    for token in set(end_of_turn(tokenizer)) - set(tokenizer.stop_ids):
        log.info("replies will end at %s", tokenizer.token_of(token))
        with tokenizer.editing("generation_config.json") as settings:
            settings["eos_token_id"] = [token, *tokenizer.stop_ids]
