/** The rows of a miles or verl dataset. A row may hold the gold patch, so only these few fields are kept, and the inputs that are asked for. */
import { statSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { isTaskDir } from '../../activities/task/find';
import { clip, InputError } from '../../core/errors';
import type { Inputs } from '../../core/inputs';
import { parseInput } from '../../core/parse';
import { fromHarborName, trialRequestSchema } from '../../core/request';
import { objectIn, rowInputs, type RowKey } from '../../core/row-inputs';
import { readJsonLines } from './jsonl';

const MAX_ROWS = 1_000_000;

export interface Row {
  /** `file:line`. */
  where: string;
  task: string;
  /** As Harbor names it. */
  agent?: string;
  tool_selection?: string[];
  inputs?: Inputs;
  /** Inputs that it has, and that were not asked for. */
  unused?: string[];
}

const name = z.union([z.string(), z.int().transform(String)], 'must be text').nullish();

const fields = z.looseObject({
  instance_id: name,
  // Some datasets describe the task in this one.
  task: name.catch(null),
  agent_name: name,
  tool_selection: z.array(z.string()).nullish(),
});
const rowSchema = z.looseObject(
  { metadata: z.unknown().optional(), extra_info: z.unknown().optional() },
  'must be an object',
);

/** Any file is taken for one, since a task is a folder. */
export function isDataset(arg: string): boolean {
  const stats = statSync(arg, { throwIfNoEntry: false });
  return stats ? !stats.isDirectory() : /\.jsonl$/i.test(arg);
}

const nested = (value: unknown, what: string): z.output<typeof fields> =>
  value === undefined ? {} : parseInput(fields, objectIn(value, what) ?? {}, what);

function rowOf(value: unknown, where: string, keys: RowKey[]): Row {
  const row = parseInput(rowSchema, value, where);
  const top = parseInput(fields, row, where);
  const miles = nested(row.metadata, `${where}: metadata`);
  const verl = nested(row.extra_info, `${where}: extra_info`);
  const task = [miles.instance_id, miles.task, verl.task, verl.instance_id, top.instance_id, top.task].find(
    Boolean,
  );
  if (!task)
    throw new InputError(
      `${where}: the row names no task. Give it "instance_id", at the top or in "metadata" or "extra_info".`,
    );
  const has = (key: string): boolean => [top, miles, verl].some((place) => (place[key] ?? '') !== '');
  const unused = (['instruction', 'system_prompt', 'env'] as const).filter(
    (key) => !keys.includes(key) && has(key),
  );
  return {
    ...(keys.length > 0 && { inputs: rowInputs(row, keys, where) }),
    ...(unused.length > 0 && { unused }),
    where,
    task: task.trim(),
    // At the top, verl names one of its own agent loops.
    agent: miles.agent_name ?? (top.agent_name === 'tool_agent' ? 'tool' : undefined),
    tool_selection: verl.tool_selection ?? miles.tool_selection ?? top.tool_selection ?? undefined,
  };
}

export async function readDataset(file: string, keys: RowKey[] = []): Promise<Row[]> {
  const rows: Row[] = [];
  for await (const { value, where } of readJsonLines(file)) {
    if (rows.length === MAX_ROWS) throw new InputError(`${file} has more than ${MAX_ROWS} rows. Split it.`);
    rows.push(rowOf(value, where, keys));
  }
  if (rows.length === 0) throw new InputError(`${file} has no rows.`);
  return rows;
}

export function agentFor({ agent, where }: Row, known: string[]): string | undefined {
  if (agent === undefined) return undefined;
  const name = fromHarborName(agent);
  if (known.includes(name)) return name;
  throw new InputError(
    `${where}: there is no agent ${JSON.stringify(clip(agent, 100))}. Choose one for all rows with --agent.`,
  );
}

export function taskDirFor({ task, where }: Row, tasksDir: string): string {
  parseInput(trialRequestSchema.shape.task, task, `${where}: the task ${JSON.stringify(clip(task, 100))}`);
  const dir = join(tasksDir, task);
  if (isTaskDir(dir)) return dir;
  throw new InputError(
    `${where}: ${join(dir, 'task.toml')} does not exist. Check the task's name, and that --tasks-dir is the tasks' folder.`,
  );
}
