/** What one `trialflow run` was asked for, so that the same command can go on with it and others can read it. */
import { z } from 'zod';
import type { TrialResult } from '../core/result';
import { passOver } from '../core/stored';
import { FILE, readResult, readStored, type Store } from './store';

const runSchema = z.object({
  version: z.literal(1),
  name: z.string(),
  /** Of all that shapes a trial, apart from its task. */
  settings_sha256: z.string(),
  sandbox: z.string(),
  task_dirs: z.record(z.string(), z.string()),
  /** For each sample, the id of its first trial. */
  samples: z.array(z.string()),
  /** Those that an earlier command of the run had, and the latest has not. */
  dropped: z.array(z.string()).optional(),
  /** Goes into the ids, where a deployment may still have those of a deleted run with this name. */
  nonce: z.string().optional(),
  started_at: z.iso.datetime().optional(),
  /** Such as "bash agent on my-model". */
  setup: z.string().optional(),
});
export type Run = z.output<typeof runSchema>;

export const readRun = (store: Store, name: string): Promise<Run | null> =>
  readStored(store, name, FILE.run, runSchema);

export const writeRun = (store: Store, run: Run): Promise<void> =>
  store.put(run.name, FILE.run, JSON.stringify(run));

export const sampleOf = (trialId: string): string => trialId.replace(/-r\d+$/, '');

/** A sample's id is its group's, and a number. */
export const groupsOf = ({ samples }: Run): string[] => [
  ...new Set(samples.map((id) => id.replace(/-\d+$/, ''))),
];

/** A sample whose trial ended without a reward is drawn again when its run goes on. An id is never used twice. */
export const drawId = (sample: string, draw: number): string => (draw === 0 ? sample : `${sample}-r${draw}`);

export const nextDrawId = (trialId: string): string =>
  drawId(sampleOf(trialId), Number(/-r(\d+)$/.exec(trialId)?.[1] ?? 0) + 1);

/** How many of a sample's trials have finished, and the result of the last. One whose result is damaged is as good as failed. */
export async function lastDraw(
  store: Store,
  sample: string,
  warn: (message: string) => void,
): Promise<{ draws: number; result?: TrialResult }> {
  let result: TrialResult | undefined;
  for (let draws = 0; ; draws++) {
    const id = drawId(sample, draws);
    if (result?.status === 'scored' || !(await store.has(id, FILE.result))) return { draws, result };
    result = (await readResult(store, id).catch(passOver(warn))) ?? undefined;
  }
}
