/** The measures of trialflow alone that take a few minutes at most. */
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { TrialResult } from '../../core/result';
import { SUBMIT } from '../../test/support/policy';
import { runCli } from '../../test/support/processes';
import { writeTokenizer } from '../../test/activities/policy/tokens/fixture';
import { startEngine } from '../../test/activities/policy/mocks/engine';
import { sglang } from '../../test/activities/policy/mocks/sglang';
import { atMost, median, type Measure } from './measure';
import { Rig, timed } from './rig';

async function inTempDir<T>(use: (dir: string) => Promise<T>): Promise<T> {
  const dir = mkdtempSync(join(tmpdir(), 'trialflow-bench-'));
  return use(dir).finally(() => rmSync(dir, { recursive: true }));
}

/** The seconds of the steps that grow with a trial. The others' fixed cost would hide how they do. */
const growing = ({ timings: { agent = NaN, snapshot = NaN, cleanup = NaN } }: TrialResult): number =>
  agent + snapshot + cleanup;

export const growth: Measure = ({ signal }) =>
  inTempDir((dir) =>
    Rig.with({ slots: 1, workerFlags: ['--tokenizers-dir', dir], signal }, async (rig) => {
      const { encode } = writeTokenizer(join(dir, 'chatml'), 'chatml');
      const task = await rig.addTask(0);
      const play = async (task: string, turns: number, more?: object): Promise<number> =>
        growing(await rig.run(rig.requestFor(task, rig.policy.add({ turns }), more)));
      const byTurns = (size: number): Promise<number> => play(task, 100 * size);
      const byFiles = async (size: number): Promise<number> =>
        play(await rig.addTask(1700 * size), 30, { credit: {} });
      const byTokens = async (size: number): Promise<number> => {
        const experts = { layers: 48, top_k: 8 };
        const reply = (_call: unknown, turn: number): { ids: number[] } => {
          const command = turn < 9 ? `: ${'x'.repeat(1100 * size)}` : SUBMIT;
          const call = JSON.stringify({ name: 'bash', arguments: { command } });
          return { ids: encode(`<tool_call>\n${call}\n</tool_call><|im_end|>`) };
        };
        const engine = await startEngine(sglang, reply, { experts });
        const policy = { ...engine.spec, tokenizer: 'chatml' };
        return growing(await rig.run({ task, policy }).finally(() => engine.close()));
      };

      await byTokens(1);
      const rows = [];
      for (const [what, seconds] of [
        ['1,000 turns against 100', byTurns],
        ['17,000 files against 1,700, with snapshots', byFiles],
        ['100K tokens against 10K, with routed experts', byTokens],
      ] as const)
        rows.push(atMost(`Time for ${what}`, ' ×', (await seconds(10)) / (await seconds(1)), 10));
      return rows;
    }),
  );

export const start: Measure = () =>
  inTempDir(async (dir) => {
    const task = join(__dirname, '..', '..', 'examples', 'tasks', 'slugify');
    const untilSlot = async (): Promise<number> => {
      const startedAt = Date.now();
      const { stdout } = await runCli(['run', task, '--agent', 'oracle', '--json', '--data-dir', dir]);
      const { submitted_at, timings } = JSON.parse(stdout) as TrialResult;
      return (Date.parse(submitted_at) - startedAt) / 1000 + (timings.queue ?? NaN);
    };
    const medianOf = async (take: () => Promise<number>): Promise<number> => {
      const seconds = [];
      for (let run = 0; run < 6; run++) seconds.push(await take());
      return median(seconds.slice(1));
    };
    return [
      atMost('`trialflow --help`', ' s', await medianOf(() => timed(() => runCli(['--help']))), 0.3),
      atMost(
        "A warm `run`, until its first trial has a slot, Temporal's start included",
        ' s',
        await medianOf(untilSlot),
        3,
      ),
    ];
  });
