import { z } from 'zod';
import { listTrials } from '../client/listing';
import { isFinal, STATUSES } from '../core/result';
import { count, pairs, parseFlags } from './flag-values';
import { withTrials } from './session';
import { readSettings } from './settings';
import { trialTable } from './text';

const lsSchema = z.object({
  label: pairs,
  status: z.enum(STATUSES, `must be one of ${STATUSES.join(', ')}`).optional(),
  limit: count,
  json: z.boolean().default(false),
});

export async function main(_args: string[], flags: unknown): Promise<number> {
  const { label: labels, status, limit, json } = parseFlags(lsSchema, flags);
  const settings = readSettings(flags, { waiting: false });
  const found = await withTrials(settings, async (trials) => {
    const listed = await listTrials(trials, { labels, status, limit });
    return Promise.all(listed.map(async (trial) => (isFinal(trial) ? trial : trials.get(trial.id))));
  });
  if (json) for (const trial of found) console.log(JSON.stringify(trial));
  else console.log(found.length > 0 ? trialTable(found) : `No trials in ${settings.trialsDir}.`);
  if (found.length === limit) console.error(`Showing the first ${limit}. Raise --limit for more.`);
  return 0;
}
