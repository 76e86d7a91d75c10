"""Reading a config's YAML."""

from pathlib import Path
from typing import Any

import yaml

from bayesnn.errors import InputError


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the config's types to read: to YAML, 010 is 8 and no is false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                name = key.value.replace("-", "_")
                if name in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is given twice", key.start_mark
                    )
                seen.add(name)
        return super().construct_mapping(node, deep)


for _kind in "int", "float", "bool", "timestamp":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_config(path: Path) -> dict[str, Any]:
    """The keys and values of a YAML file, not yet checked."""
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except FileNotFoundError:
        raise InputError(f"the config {path} does not exist") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}; mend the YAML there") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold lines of the form `key: value`")
    return {str(key).replace("-", "_"): value for key, value in (values or {}).items()}
