/**
 * The programs that a host has, in `agents/` of its data directory:
 *
 *   NAME.json     what is installed under that name
 *   files/…       a folder for each install, which is never written again
 */
import { mkdir, rm } from 'node:fs/promises';
import { basename, join, parse } from 'node:path';
import { z } from 'zod';
import { clip, InputError } from '../../core/errors';
import { programSchema, type Program } from '../../core/program';
import { agentNameSchema, isProgram, OWN_AGENTS, type TrialSpec } from '../../core/request';
import { listDir, readJson, writeAtomic } from '../../system/files';

const BUNDLED = join(__dirname, 'entries');

const recordSchema = programSchema.extend({ version: z.literal(1), entry_sha256: z.string() });
export type Installed = z.output<typeof recordSchema>;

/** The names of the entries that ship with trialflow. */
export const bundledNames = (): string[] => listDir(BUNDLED).map((file) => parse(file).name);
export const bundledFile = (name: string): string => join(BUNDLED, `${name}.yaml`);

export class Shelf {
  readonly root: string;
  readonly files: string;

  constructor(dataDir: string) {
    this.root = join(dataDir, 'agents');
    this.files = join(this.root, 'files');
  }

  get names(): string[] {
    return listDir(this.root).flatMap((file) => /^(.+)\.json$/.exec(file)?.[1] ?? []);
  }

  get(name: string): Installed | null {
    const record = agentNameSchema.safeParse(name).success
      ? readJson(join(this.root, `${name}.json`), recordSchema)
      : null;
    return record && { ...record, dir: record.dir && join(this.files, record.dir) };
  }

  async put(name: string, record: Installed): Promise<void> {
    await mkdir(this.root, { recursive: true });
    const stored: Installed = { ...record, dir: record.dir && basename(record.dir) };
    await writeAtomic(join(this.root, `${name}.json`), JSON.stringify(stored, null, 2));
  }

  /** Removes the files of installs that were replaced or cut short, but for those `inUse`. */
  async prune(inUse: (string | undefined)[]): Promise<void> {
    const kept = [...inUse, ...this.names.map((name) => this.get(name)?.dir)].map((dir) =>
      basename(dir ?? ''),
    );
    for (const dir of listDir(this.files))
      if (!kept.includes(dir)) await rm(join(this.files, dir), { recursive: true, force: true });
  }

  /** The agents that trialflow names, and those installed here. */
  get known(): string[] {
    return [...new Set([...OWN_AGENTS, 'program', ...bundledNames(), ...this.names])];
  }

  assertKnown(name: string): void {
    if (!isProgram(name)) return;
    const { known } = this;
    if (!known.includes(name))
      throw new InputError(
        `There is no agent ${JSON.stringify(clip(name, 100))}. The agents are: ${known.join(', ')}. Add your own with "trialflow agents install FILE.yaml".`,
      );
  }

  /** What a request's agent runs, if it is a program. Throws if this host lacks it. */
  programFor({ name, command }: Pick<TrialSpec['agent'], 'name' | 'command'>): Program | undefined {
    if (!isProgram(name)) return undefined;
    if (process.platform !== 'linux') throw new InputError(`The agent "${name}" needs a worker on Linux.`);
    if (command !== undefined) return { command, env: {}, files: {} };
    this.assertKnown(name);
    const installed = this.get(name);
    if (installed) return programSchema.parse(installed);
    throw new InputError(
      `The agent "${name}" is not installed on this host. Run "trialflow agents install ${name}" there, with the worker's --data-dir.`,
    );
  }
}
