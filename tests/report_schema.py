"""The JSON Schema of --json. Run as a script, this prints it from the types."""

import json
from pathlib import Path

import jsonschema
import msgspec

from reprokit.report import schema

SHIPPED = Path(schema.__file__).with_suffix(".json")


def from_the_types():
    outputs, definitions = msgspec.json.schema_components(schema.OUTPUTS)
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "What reprokit prints with --json"}
    return {**head, "anyOf": list(outputs), "$defs": definitions}


def validate(output):
    """Users must allow for new fields. Here, one that the schema lacks is an error."""
    definitions = json.loads(SHIPPED.read_text())["$defs"]
    closed = {name: {**each, "additionalProperties": False} for name, each in definitions.items()}
    fitting = max(
        (kind.__name__ for kind in schema.OUTPUTS), key=lambda name: -len(output.keys() ^ closed[name]["required"])
    )
    jsonschema.Draft202012Validator({"$ref": f"#/$defs/{fitting}", "$defs": closed}).validate(
        json.loads(json.dumps(output))
    )


if __name__ == "__main__":
    print(json.dumps(from_the_types(), indent=1))
