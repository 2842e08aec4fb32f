import { z } from 'zod';
import { Listing } from '../../client/listing';
import { STATUSES } from '../../core/result';
import { trialTable } from '../../reports/text';
import { count, pairs, parseFlags, reward } from '../options/flag-values';
import { readSettings } from '../options/settings';
import { withTrials } from '../session';

const lsSchema = z.object({
  label: pairs,
  status: z.enum(STATUSES, `must be one of ${STATUSES.join(', ')}`).optional(),
  task: z.string().optional(),
  run: z.string().optional(),
  minReward: reward.optional(),
  maxReward: reward.optional(),
  limit: count,
  json: z.boolean().default(false),
});

export async function main(_args: string[], flags: unknown): Promise<number> {
  const { label: labels, json, ...filter } = parseFlags(lsSchema, flags);
  const settings = readSettings(flags, { waiting: false });
  await withTrials(settings, async (trials) => {
    const listing = new Listing(trials, settings.dataDir);
    const found = await listing.list({ ...filter, labels });
    if (json) for (const trial of found) console.log(JSON.stringify(trial));
    else if (found.length > 0) console.log(trialTable(found, true));
    else if ((await listing.list({ limit: 1 })).length > 0)
      console.log(`${settings.trialsDir} has trials, but none matches the filter.`);
    else console.log(`No trials in ${settings.trialsDir}.`);
    if (found.length === filter.limit)
      console.error(`Showing the first ${filter.limit}. Raise --limit for more.`);
  });
  return 0;
}
