import { dirname, resolve } from 'node:path';
import { z } from 'zod';
import { InputError } from '../../core/errors';
import { parseInput } from '../../core/parse';
import type { Pool } from '../../core/pool';
import { selectedTools, type TrialSpec } from '../../core/request';
import { remembered } from '../../system/remembered';
import { readYaml } from '../../system/yaml';
import { BUILTIN_NAMES, ENTRY_SCHEMAS, namesIn, type ToolEntry } from './entries';

/** By tool name, in the file's order. `where` names the file and the entry, for messages. */
export type ToolRegistry = Map<string, { entry: ToolEntry; where: string }>;

const SHAPE = 'must hold "tools:" and a list of entries under it';
const fileSchema = z.strictObject(
  { tools: z.array(z.unknown(), 'must be a list of entries').min(1, 'must list at least one tool') },
  { error: ({ code }) => (code === 'invalid_type' ? SHAPE : undefined) },
);

function parseEntry(value: unknown, where: string, dir: string): ToolEntry {
  const keys = Object.keys(value ?? {});
  const [kind, ...others] = Object.entries(ENTRY_SCHEMAS).filter(([key]) => keys.includes(key));
  if (!kind || others.length > 0)
    throw new InputError(`${where}: needs exactly one of the keys ${Object.keys(ENTRY_SCHEMAS).join(', ')}.`);
  const entry = parseInput(kind[1], value, where);
  if ('module' in entry) return { ...entry, module: resolve(dir, entry.module) };
  return 'cwd' in entry ? { ...entry, cwd: resolve(dir, entry.cwd) } : entry;
}

/** Without a file, the built-ins. */
export function readRegistry(file: string | undefined): ToolRegistry {
  if (file === undefined)
    return new Map(BUILTIN_NAMES.map((builtin) => [builtin, { entry: { builtin }, where: builtin }]));
  const registry: ToolRegistry = new Map();
  const { tools } = parseInput(fileSchema, readYaml(file, 'tools file', '--tools').value, file);
  for (const [index, value] of tools.entries()) {
    const named = z.object({ name: z.string().max(100) }).safeParse(value).data;
    const where = `${file}, entry ${index + 1}${named ? ` (${named.name})` : ''}`;
    const entry = parseEntry(value, where, dirname(file));
    for (const name of namesIn(entry)) {
      if (registry.has(name)) throw new InputError(`${where}: there is already a tool named "${name}".`);
      registry.set(name, { entry, where });
    }
  }
  return registry;
}

const registries = new Map<string, ToolRegistry>();

/** Read once for each pool, so that an edit reaches no trial before a restart has checked it. */
export function registryOf({ task_queue, tools_file }: Pool): ToolRegistry {
  return remembered(registries, JSON.stringify([task_queue, tools_file]), () => readRegistry(tools_file));
}

/** Refuses a name that does not exist. Without a pool, the tool agent's selection is left to the host that admits it. */
export function checkSelection(spec: TrialSpec, pool: Pool | undefined, offered?: string[]): void {
  const { name: agent } = spec.agent;
  const known =
    agent === 'bash' ? ['bash'] : agent === 'tool' && pool && (offered ?? [...registryOf(pool).keys()]);
  if (!known) return;
  const unknown = selectedTools(spec).filter((name) => !known.includes(name));
  if (unknown.length === 0) return;
  const names = unknown.slice(0, 5).map((name) => JSON.stringify(name));
  throw new InputError(
    `The ${agent} agent has no tool ${names.join(' or ')}; the tools are: ${known.join(', ')}.`,
  );
}
