import { z } from 'zod';
import { createProvider } from '../../activities/sandbox/providers';
import { Leases } from '../../activities/state/leases';
import { TaskCache } from '../../activities/task/cache';
import { messageOf } from '../../core/errors';
import { megabytes, plural } from '../../reports/text';
import { sweepCheckpoints } from '../../store/checkpoints';
import { pruneLive } from '../../store/live';
import { Retention } from '../../workers/host/retention';
import { amount, parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';
import { withTrials } from '../session';

/** A submitter pins a task a moment before its trial exists. */
const LEAST_AGE_MS = 60_000;

export function main(_args: string[], flags: unknown): Promise<number> {
  const { unusedDays } = parseFlags(z.object({ unusedDays: amount }), flags);
  const settings = readSettings(flags, { waiting: false });
  const before = Date.now() - Math.max(unusedDays * 86_400_000, LEAST_AGE_MS);
  return withTrials(settings, async ({ store, client }) => {
    const provider = createProvider(settings.pool.sandbox, settings);
    const [leases, taskCache] = [new Leases(settings.dataDir), new TaskCache(store, settings.dataDir)];
    const retention = new Retention({ store, leases, taskCache, provider: () => provider }, client, settings);
    await pruneLive(store);
    const tasks = await retention.removeTasks(before);
    console.log(
      `In the store: ${plural(tasks.count, 'task')} that no trial refers to (${megabytes(tasks.bytes)}).`,
    );
    const orphans = await sweepCheckpoints(store, Date.now() - LEAST_AGE_MS);
    if (orphans > 0) console.log(`Also checkpoints that no trial refers to (${megabytes(orphans)}).`);
    const copies = await retention.removeCopies(before);
    const images = await provider.prune(before).catch((error: unknown) => {
      console.error(`Cannot look at the images: ${messageOf(error)}`);
      return 0;
    });
    provider.close();
    console.log(`On this host: ${plural(copies, 'unpacked task')} and ${plural(images, 'built image')}.`);
    return 0;
  });
}
