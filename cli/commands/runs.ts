import { z } from 'zod';
import { scoreboard } from '../../core/scoreboard';
import { passOver } from '../../core/stored';
import { ageOf, number, plain, table } from '../../reports/text';
import { openStore } from '../../store/open';
import { groupsOf, readRun, sampleOf } from '../../store/runs';
import { TrialIndex } from '../../store/trial-index';
import { parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';

export async function main(_args: string[], flags: unknown): Promise<number> {
  const { json } = parseFlags(z.object({ json: z.boolean().default(false) }), flags);
  const { trialsDir, dataDir } = readSettings(flags, { waiting: false });
  const warn = (why: string): void => console.error(plain(why));
  const store = await openStore(trialsDir);
  const index = new TrialIndex(store, dataDir, warn);
  await index.reconcile();
  const runs = [];
  for (const name of index.runNames()) {
    const run = await readRun(store, name).catch(passOver(warn));
    if (!run) continue;
    const samples = new Set(run.samples);
    const rows = index.rows({ groups: groupsOf(run) }, -1).filter(({ id }) => samples.has(sampleOf(id)));
    const { scored, mean_reward } = scoreboard(rows);
    const started_at = run.started_at ?? rows.at(-1)?.submitted_at ?? null;
    runs.push({
      name,
      samples: run.samples.length,
      scored,
      mean_reward,
      started_at,
      setup: run.setup ?? null,
    });
  }
  runs.sort((a, b) => (b.started_at ?? '').localeCompare(a.started_at ?? ''));
  const lines = runs.map(({ name, samples, scored, mean_reward, started_at, setup }) => [
    name,
    `${scored} of ${samples}`,
    number(mean_reward),
    started_at === null ? '-' : ageOf(started_at),
    setup ?? '-',
  ]);
  if (json) for (const run of runs) console.log(JSON.stringify(run));
  else
    console.log(
      runs.length > 0
        ? table([['RUN', 'SCORED', 'MEAN REWARD', 'AGE', 'SETUP'], ...lines])
        : `No runs in ${trialsDir}.`,
    );
  return 0;
}
