"""Parsers for setting values, which come typed from Hydra or as text from a variable."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.variables import device_names


@dataclass(frozen=True)
class Parser:
    expects: str
    parse: Callable[[Any], Any]  # raises ValueError

    def check(self, name: str, value: Any) -> Any:
        """Parse what the user gave under this name, or say what would work."""
        try:
            return self.parse(value)
        except ValueError:
            shown = "''" if value == "" else value
            why = ", since Intel GPUs are neither counted nor leased" if value == "xpu" else ""  # torchrun takes it
            raise LauncherError(f"{name}={shown} is not valid{why}. Use {self.expects}.") from None


@dataclass(frozen=True)
class ShownRanks:
    numbers: frozenset[int]
    are_local: bool


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _match(pattern: str, value: Any) -> re.Match[str]:
    match = re.fullmatch(pattern, str(value).strip(), re.ASCII)
    if match is None or isinstance(value, bool | list | dict):
        raise ValueError
    return match


def whole(low: int, high: int | None = None) -> Parser:
    def parse(value: Any) -> int:
        number = int(_match(r"\d+", value)[0])
        _require(low <= number and (high is None or number <= high))
        return number

    return Parser(f"a whole number from {low}" + (f" to {high}" if high else " up"), parse)


def seconds(*, zero: bool) -> Parser:
    def parse(value: Any) -> float:
        number = float(_match(r"[\d.e+-]+", value)[0])
        _require(0 < number < threading.TIMEOUT_MAX or (zero and number == 0))
        return number

    return Parser("a number of seconds, " + ("0 or more" if zero else "above 0"), parse)


def amount(unit: str) -> Parser:
    return Parser(f"a number of {unit}, above 0", seconds(zero=False).parse)


def word(*choices: str) -> Parser:
    return Parser(" or ".join(choices), lambda value: _match("|".join(choices), value)[0])


def unset(*words: str) -> Parser:
    """Words such as `auto`, which leave the choice to the launcher. They parse to None."""

    def parse(value: Any) -> None:
        word(*words).parse(value)

    return Parser(" or ".join(words), parse)


def either(first: Parser, second: Parser) -> Parser:
    def parse(value: Any) -> Any:
        try:
            return first.parse(value)
        except ValueError:
            return second.parse(value)

    return Parser(f"{first.expects}, or {second.expects}", parse)


def or_empty(parser: Parser) -> Parser:
    """Configs for submitit often have `""` for an option that is not used. It parses to None."""
    return Parser(parser.expects, either(unset(""), parser).parse)


def _flag(value: Any) -> bool:
    return _match("true|false|1|0", str(value).lower())[0] in ("true", "1")


def _fraction(value: Any) -> float:
    _require(isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1)
    return float(value)


def _modules(value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list) else (value,)
    _require(all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names))
    return names


def _devices(value: Any) -> tuple[str, ...]:
    # A bare number is refused: Lightning's users would mean a count by it, CUDA's an index.
    _require(isinstance(value, list))
    names = tuple(_match(r"[^,]+", item)[0] for item in value)
    _require(_device_text(",".join(names)) == names)
    return names


def _device_text(text: str) -> tuple[str, ...]:
    """CUDA knows no ranges and no `cuda:0`: it would read `0-3` as one device or as none."""
    names = device_names(text)
    _require(
        not any(re.search(r"[:\s\[]|^\d+(-|\.\.)\d|^(cuda|gpu|cpu|all)\d*$", name, re.IGNORECASE) for name in names)
    )
    return names


def _ranks(value: Any) -> ShownRanks:
    is_local = isinstance(value, dict) and value.keys() == {"local"}
    numbers = value["local"] if is_local else value
    return ShownRanks(frozenset(map(whole(0).parse, numbers if isinstance(numbers, list) else [numbers])), is_local)


def _mapping(value: Any, parse_item: Callable[[Any], Any]) -> dict[str, Any]:
    _require(isinstance(value, dict))
    return {str(name): parse_item(item) for name, item in value.items()}


def _option(value: Any) -> Any:
    _require(not isinstance(value, list | dict))
    return value


def _lines(value: Any) -> tuple[str, ...]:
    return tuple(str(_option(line)) for line in (value if isinstance(value, list) else [value]))


def _names(value: Any) -> str:
    return ",".join(map(TEXT.parse, value if isinstance(value, list) else [value]))


def _keys(value: Any) -> tuple[str, ...]:
    return tuple(_match(r"\+{0,2}([^\s=,+]+)", key)[1] for key in (value if isinstance(value, list) else [value]))


def _node_range(value: Any) -> tuple[int, int]:
    match = _match(r"(\d+)(?::(\d+))?", value)
    low, high = int(match[1]), int(match[2] or match[1])
    _require(1 <= low <= high)
    return low, high


def _endpoint(value: Any) -> tuple[str, int | None]:
    match = _match(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d+))?", value)
    return match[1] or match[2], whole(0, 65535).parse(match[3]) if match[3] else None


_RDZV_NUMBERS = ("join_timeout", "timeout", "keep_alive_interval", "keep_alive_max_attempt")
_RDZV_ETCD = ("protocol", "etcd_prefix", "ssl_cert", "cert", "ssl_cert_key", "key", "ca_cert", "cacert")
RDZV_NAMES = frozenset({*_RDZV_NUMBERS, *_RDZV_ETCD, "last_call_timeout", "is_host"})


def _rdzv_conf(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        _require(isinstance(value, str))
        pairs = (_match(r"(\w+)\s*=\s*(.+)", pair) for pair in value.split(",") if pair.strip())
        value = {pair[1]: pair[2] for pair in pairs}
    parsers = dict.fromkeys(_RDZV_NUMBERS, seconds(zero=False))
    parsers.update(last_call_timeout=seconds(zero=True), is_host=FLAG)
    return {name: parsers.get(name, TEXT).parse(item) for name, item in value.items()}


ANYTHING = Parser("any value", lambda value: value)
TEXT = Parser("a name or a number", lambda value: _match(r".+", value)[0])
FLAG = Parser("true or false (1 or 0)", _flag)
FRACTION = Parser("a number from 0 to 1", _fraction)
RANK_COUNT = either(whole(1), word("auto", "gpu", "cpu"))
JOB_COUNT = either(whole(1), unset("auto", "-1"))
COUNT_OR_ALL = either(whole(1), unset("all"))
PORT = whole(1024, 65535)
HOST = Parser("a host name or an IP address, without a port", lambda value: _match(_HOST, value)[0].strip("[]"))
_HOST = r"[\w.-]+|\[?[\da-fA-F]*:[\da-fA-F]*:[\w:.%]*\]?"
BACKEND = Parser(
    "auto, or a torch backend such as gloo, nccl or 'cpu:gloo,cuda:nccl'",
    lambda value: _match(r"auto|gloo|nccl|mpi|ucc|xccl|\w+:\w+(,\w+:\w+)*", value)[0],
)
MODULES = Parser("auto, or a list of module names such as [auto,scipy.stats]", _modules)
DEVICES = Parser("a list of distinct devices such as [0,1], each by its number or UUID", _devices)
DEVICE_TEXT = Parser("each device's number or UUID, such as '0,1'", _device_text)
RANKS = Parser("a list of ranks such as [0], or of local ranks such as {local:[0]}", _ranks)
NAMES = Parser("a name, or a list of names", _names)
KEYS = Parser("a key of the config such as seed, or a list such as [seed,data.fold]", _keys)
GLOBS = Parser("a path or a pattern, or a list such as [base.pt,'cache/*']", _lines)
LINES = Parser("a list of texts, each in quotes", _lines)
GPUS = Parser("a number of GPUs, or TYPE:NUMBER", lambda value: _match(r"([\w.-]+:)?\d+", value)[0])
MAPPING = Parser("a mapping such as {name:value}", lambda value: _mapping(value, ANYTHING.parse))
OPTIONS = Parser("a mapping of sbatch's options, such as {mail-type:END}", lambda value: _mapping(value, _option))
AMOUNTS = Parser("a mapping of amounts, such as {memory:8e9}", lambda value: _mapping(value, amount("").parse))
NODE_RANGE = Parser("N or MIN:MAX, with 1 <= MIN <= MAX", _node_range)
ENDPOINT = Parser("HOST or HOST:PORT", _endpoint)
RDZV_CONF = Parser("'name=value,name=value' or a mapping, with timeouts as positive seconds", _rdzv_conf)
