/** Names a run and its trials. The ids follow from the name, which is how a run finds its earlier trials. */
import { randomBytes } from 'node:crypto';
import { basename } from 'node:path';
import pLimit from 'p-limit';
import type { Recording } from '../../activities/policy/replay';
import { digestOf } from '../../core/digest';
import { InputError } from '../../core/errors';
import type { PinnedTask } from '../../core/origin';
import type { TrialSpec } from '../../core/request';
import type { TrialResult } from '../../core/result';
import { nullIfDamaged } from '../../core/stored';
import { plain } from '../../reports/text';
import { lastDraw, readRun, writeRun } from '../../store/runs';
import type { Store } from '../../store/store';
import { remembered } from '../../system/remembered';

export interface Job {
  taskDir: string;
  /** For a deployment, where `taskDir` is only a name: the task's folder, if this machine has it. */
  upload?: string | undefined;
  /** The task's content, where that is settled whatever the folder holds. */
  pinned?: PinnedTask | undefined;
  spec: TrialSpec;
  recording?: Recording;
  /** Tells apart several groups of one task. */
  row?: string;
}

export interface RunIdentity {
  name: string;
  settings_sha256: string;
  /** The command has only some of the run's samples. */
  isPartial?: boolean;
  isRemote?: boolean;
}

export interface Sample {
  /** Such as `fix-parser-3fa9c1d2-0`. The samples of a task are a group, whose id they extend. */
  id: string;
  group: string;
  job: Job;
  /** Its trials that have finished. */
  draws: number;
  scored?: TrialResult;
}

/** Any text as the start of an id. */
export const slug = (text: string): string =>
  text
    .normalize('NFKD')
    .replace(/\p{M}/gu, '')
    .replace(/[^\w.-]+/g, '-')
    .replace(/^[_.-]+/, '')
    .slice(0, 60) || 'task';

/** A run that no later command goes on with, unless it is given the name. */
export const newRun = (settings_sha256 = ''): RunIdentity => ({
  name: `run-${randomBytes(4).toString('hex')}`,
  settings_sha256,
});

function identify(jobs: Job[], run: string): Sample[] {
  const groups = new Map<string, { group: string; size: number }>();
  const slugs = new Map<string, string>();
  return jobs.map((job) => {
    const key = JSON.stringify([run, job.taskDir, job.row]);
    const known = groups.get(key) ?? {
      group: `${remembered(slugs, job.taskDir, () => slug(basename(job.taskDir)))}-${digestOf(key).slice(0, 8)}`,
      size: 0,
    };
    groups.set(key, known);
    return { id: `${known.group}-${known.size++}`, group: known.group, job, draws: 0 };
  });
}

/** Records the run, and says how far each of its samples has come. */
export async function planRun(
  store: Store,
  jobs: Job[],
  run: RunIdentity,
  sandbox: string,
): Promise<Sample[]> {
  const earlier = await readRun(store, run.name).catch(nullIfDamaged);
  if (earlier && earlier.settings_sha256 !== run.settings_sha256)
    throw new InputError(
      `The run "${run.name}" was started with other settings. Repeat those to go on with it, or give another --name.`,
    );
  const nonce = earlier ? earlier.nonce : run.isRemote ? randomBytes(4).toString('hex') : undefined;
  const samples = identify(jobs, run.name + (nonce ?? ''));
  const ids = new Set([...((run.isPartial && earlier?.samples) || []), ...samples.map(({ id }) => id)]);
  await writeRun(store, {
    version: 1,
    name: run.name,
    settings_sha256: run.settings_sha256,
    nonce,
    sandbox,
    started_at: earlier ? earlier.started_at : new Date().toISOString(),
    setup: [
      ...new Set(
        jobs.map(
          ({ spec: { agent, policy } }) => `${agent.name} agent${policy ? ` on ${policy.model}` : ''}`,
        ),
      ),
    ].join(', '),
    task_dirs: {
      ...earlier?.task_dirs,
      ...Object.fromEntries(jobs.map(({ spec, taskDir }) => [spec.task, taskDir])),
    },
    samples: [...ids],
    dropped: earlier
      ? [...earlier.samples, ...(earlier.dropped ?? [])].filter((id) => !ids.has(id))
      : undefined,
  });
  if (!earlier) return samples;
  const few = pLimit(16);
  return Promise.all(
    samples.map(async (sample) => {
      const { draws, result } = await few(() =>
        lastDraw(store, sample.id, (why) => console.error(plain(`Running it again. ${why}`))),
      );
      return { ...sample, draws, scored: result?.status === 'scored' ? result : undefined };
    }),
  );
}
