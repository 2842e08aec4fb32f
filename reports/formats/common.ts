import { mkdir, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { entriesOf, type Trajectory } from '../../core/trajectory';
import { VERSION } from '../../system/version';

export interface AgentInfo {
  name: string;
  version: string;
  model?: string;
}

/** `oracle` and `nop` are Harbor's own names. A trial that never had a host left no record of its agent. */
export function agentOf(trajectory: Trajectory | null): AgentInfo {
  const { name, model } = trajectory?.agent ?? {};
  const release = entriesOf(trajectory?.entries ?? [], 'exit')[0]?.data.release;
  if (name !== undefined && release !== undefined) return { name, version: release, model };
  const isHarbors = name === 'oracle' || name === 'nop';
  return { name: isHarbors ? name : name ? `trialflow-${name}` : 'trialflow', version: VERSION, model };
}

/** Through UTF-8, because Pydantic refuses half a surrogate pair. */
export const jsonText = (value: unknown, indent?: number): string =>
  JSON.stringify(
    value,
    (_key, item: unknown) => (typeof item === 'string' ? Buffer.from(item).toString() : item),
    indent,
  );

export async function write(path: string, data: string | Buffer): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  await writeFile(path, data);
}

export const writeJson = (path: string, value: unknown): Promise<void> =>
  write(path, `${jsonText(value, 2)}\n`);
