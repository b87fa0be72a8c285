// Reads an OpenAPI document from standard input, and writes its schemas as the global TypeScript namespace `Api`.
// tsc then reports any field that the console reads and the service does not send.

import { mkdir, writeFile } from "node:fs/promises";
import { json } from "node:stream/consumers";
import { compile } from "json-schema-to-typescript";

const { components } = await json(process.stdin);
const properties = {};
for (const [name, schema] of Object.entries(components.schemas)) {
  properties[name] = { $ref: `#/components/schemas/${name}` };
  // The generator declares a type for each title, and a copy of a type for each reference that has a description.
  schema.title = name;
  for (const property of Object.values(schema.properties ?? {})) property.title = property.description = undefined;
}
const root = JSON.parse(JSON.stringify({ type: "object", properties, components }));
const declarations = await compile(root, "Schemas", { additionalProperties: false, ignoreMinAndMaxItems: true });
await mkdir("build", { recursive: true });
await writeFile("build/api.d.ts", `${declarations}\nexport as namespace Api;\n`);
