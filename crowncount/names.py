"""Normalizing, comparing and deduplicating the names that users give to species, plots and columns."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

# Control characters pad fixed-width exports. The others are a zero-width space, a stray byte-order mark, and the code
# points that XML forbids: U+FFFE (that mark with its bytes swapped), U+FFFF and unpaired surrogates.
_INVISIBLE = dict.fromkeys(range(32), " ") | dict.fromkeys((0x200B, 0xFEFF, 0xFFFE, 0xFFFF, *range(0xD800, 0xE000)), "")


def normalize_name(name: str) -> str:
    """Compose accents, remove invisible characters and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).translate(_INVISIBLE).split())


def get_name_key(name: str) -> str:
    """Return a key that ignores case, whitespace and Unicode normalization form."""
    return unicodedata.normalize("NFKC", normalize_name(name)).casefold()


def deduplicate_names(names: Sequence[str], key: Callable[[str], str] = str) -> list[str]:
    """Append its position to each repeated name, as in "A (2)", without colliding with another name."""
    counts = Counter(map(key, names))
    used_keys = set(counts)
    renamed = []
    for number, name in enumerate(names, 1):
        if counts[key(name)] > 1:
            while key(name) in used_keys:
                name = f"{name} ({number})"
            used_keys.add(key(name))
        renamed.append(name)
    return renamed


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return a count with its noun, as in "1 tree" or "1,200 trees"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_truncated_list(names: Iterable[object], max_items: int = 3) -> str:
    """Join the first `max_items` names and append the count of the rest."""
    strings = [str(name) for name in names]
    return ", ".join(strings[:max_items]) + (
        f" and {len(strings) - max_items:,} more" if len(strings) > max_items else ""
    )
