import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { InputError, messageOf, TrialError } from '../../core/errors';
import type { Pool } from '../../core/pool';
import { selectedTools, type TrialSpec } from '../../core/request';
import { versionSchema } from '../../core/stored';
import { untilAborted } from '../../system/shared-work';
import { SandboxBrokenError, SandboxLostError } from '../sandbox/sandbox';
import type { Attempt } from '../state/attempt';
import { BUILTINS } from './builtins';
import { commandTool } from './command';
import { toolEntrySchema, type ToolEntry } from './entries';
import { mcpTool } from './mcp';
import { connectionTo } from './mcp-connection';
import { moduleTool } from './module';
import { checkSelection, registryOf } from './registry';
import type { TaskServers } from './task-servers';
import { signatureSchema, type Tool } from './tool';

/** A tool of one of the task's own servers. It is `repeatable` if the server says that it is read-only. */
const taskEntry = z.object({
  task_server: z.string(),
  tool: z.string(),
  repeatable: z.boolean(),
  timeout_sec: z.undefined().optional(),
});

const toolsetSchema = z.array(
  z.object({
    version: versionSchema,
    name: z.string(),
    entry: z.union([toolEntrySchema, taskEntry]),
    signature: signatureSchema,
  }),
);
/** One of a trial's tools, as it was when the trial's agent started. */
export type PinnedTool = z.output<typeof toolsetSchema>[number];
type Entry = PinnedTool['entry'];

async function load(name: string, entry: ToolEntry): Promise<Tool> {
  if ('builtin' in entry) return BUILTINS[entry.builtin]();
  if ('command' in entry) return commandTool(entry);
  return 'module' in entry ? moduleTool(entry) : mcpTool(() => connectionTo(entry), name, entry.repeatable);
}

async function taskTool(
  { task_server, tool: name, repeatable }: z.output<typeof taskEntry>,
  servers: TaskServers,
): Promise<Tool> {
  const tool = await mcpTool(
    () => servers.connectionTo(task_server),
    name,
    repeatable,
    () => servers.isInReach(task_server),
  );
  return {
    signature: tool.signature,
    call(args, call) {
      if (!repeatable) servers.noteChange(task_server);
      return tool.call(args, call);
    },
  };
}

function orFailTrial<T>(what: string, loading: Promise<T>, signal: AbortSignal): Promise<T> {
  const blamed = loading.catch((error: unknown) => {
    if (error instanceof SandboxBrokenError || error instanceof SandboxLostError) throw error;
    throw new TrialError('sandbox', `${what} cannot be used: ${messageOf(error)}`);
  });
  return untilAborted(blamed, signal);
}

function loadForTrial(name: string, entry: Entry, servers: TaskServers, signal: AbortSignal): Promise<Tool> {
  const loading = 'task_server' in entry ? taskTool(entry, servers) : load(name, entry);
  return orFailTrial(`The tool ${name}`, loading, signal);
}

const registered = (pool: Pool): Map<string, ToolEntry> =>
  new Map([...registryOf(pool)].map(([name, { entry }]) => [name, entry]));

/** The registry's tools, then the task's. One whose name is taken gets its server's in front. */
async function offered(pool: Pool, servers: TaskServers, signal: AbortSignal): Promise<Map<string, Entry>> {
  const entries = new Map<string, Entry>(registered(pool));
  for (const task_server of new Set(servers.all.map(({ name }) => name))) {
    const { tools } = await orFailTrial("The task's tools", servers.connectionTo(task_server), signal);
    for (const { name: tool, annotations } of tools) {
      const repeatable = annotations?.readOnlyHint === true;
      const name = entries.has(tool) ? `${task_server.replace(/[^\w-]/g, '_')}__${tool}` : tool;
      entries.set(name, { task_server, tool, repeatable });
    }
  }
  return entries;
}

/** Loads every module and asks every server. Gives the tools' names. */
export async function checkTools(pool: Pool): Promise<string[]> {
  const registry = registryOf(pool);
  for (const [name, { entry, where }] of registry)
    await load(name, entry).catch((error: unknown) => {
      throw new InputError(`${where}: ${messageOf(error)}`);
    });
  return [...registry.keys()];
}

async function pin<E extends Entry>(
  spec: TrialSpec,
  pool: Pool,
  entries: Map<string, E>,
  open: (name: string, entry: E) => Promise<Tool>,
): Promise<PinnedTool[]> {
  checkSelection(spec, pool, [...entries.keys()]);
  const selection = selectedTools(spec);
  const chosen = [...entries]
    .filter(([name]) => selection.length === 0 || selection.includes(name))
    .sort(([a], [b]) => selection.indexOf(a) - selection.indexOf(b));
  const toolset = await Promise.all(
    chosen.map(async ([name, entry]) => {
      const { signature } = await open(name, entry);
      return { version: 1, name, entry, signature };
    }),
  );
  // Through JSON, so that this attempt sees the very tools that a later one reads.
  return toolsetSchema.parse(JSON.parse(JSON.stringify(toolset)));
}

/** The trial's tools. They are kept with its slot, so a worker that resumes it with another tools file changes nothing. */
export function toolsetOf(
  spec: TrialSpec,
  pool: Pool,
  servers: TaskServers,
  { markers, signal }: Attempt,
): Promise<PinnedTool[]> {
  return markers.toolset()(toolsetSchema, async () =>
    pin(spec, pool, await offered(pool, servers, signal), (name, entry) =>
      loadForTrial(name, entry, servers, signal),
    ),
  );
}

/** The same for a task without servers, which takes no sandbox. */
export function registryToolsetOf(
  spec: TrialSpec,
  pool: Pool,
  { markers, signal }: Attempt,
): Promise<PinnedTool[]> {
  return markers.toolset()(toolsetSchema, () =>
    untilAborted(pin(spec, pool, registered(pool), load), signal),
  );
}

export async function openTool(
  { name, entry, signature }: PinnedTool,
  servers: TaskServers,
  signal: AbortSignal,
): Promise<Tool> {
  const tool = await loadForTrial(name, entry, servers, signal);
  // The policy would be blamed for arguments that fit what it was shown.
  if (!isDeepStrictEqual(JSON.parse(JSON.stringify(tool.signature.parameters)), signature.parameters))
    throw new TrialError('sandbox', `The parameters of the tool ${name} changed during the trial.`);
  return tool;
}
