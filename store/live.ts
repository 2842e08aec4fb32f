/** What hosts tell gateways of the present. None of it is needed a minute later. */
import { z } from 'zod';
import { pendingTrialSchema, progressSchema } from '../core/result';
import { nullIfDamaged } from '../core/stored';
import { trajectorySchema, type Trajectory } from '../core/trajectory';
import { readStored, type Store } from './store';

// No trial's id starts like these, and no task queue's name holds a "+".
const [HOSTS, GLIMPSES] = ['_+hosts', '_+glimpses'];

export const NEWS_MS = 3000;
/** A host that was killed stays listed, as silent, for this long. */
const KEPT_MS = 600_000;

const newsSchema = z.object({
  version: z.literal(1),
  host: z.string(),
  name: z.string(),
  task_queue: z.string(),
  at: z.iso.datetime(),
  slots: z.int(),
  used: z.int(),
  /** Why it takes no trials. */
  closed: z.string().optional(),
  trials: z.array(
    pendingTrialSchema
      .pick({ id: true, task: true, labels: true, group: true, submitted_at: true })
      .extend({ progress: progressSchema }),
  ),
});
/** Of one worker process. */
export type News = z.output<typeof newsSchema>;

export const isSilent = ({ at }: Pick<News, 'at'>): boolean => Date.now() - Date.parse(at) > 5 * NEWS_MS;

const fileOf = (host: string): string => `${host}-${process.pid}.json`;

export const putNews = (store: Store, news: News): Promise<void> =>
  store.put(HOSTS, fileOf(news.host), JSON.stringify(news));

export const withdrawNews = (store: Store, host: string): Promise<void> => store.remove(HOSTS, fileOf(host));

export async function readNews(store: Store): Promise<News[]> {
  const recent = (await store.files(HOSTS)).filter(({ writtenAt }) => writtenAt > Date.now() - KEPT_MS);
  const all = await Promise.all(
    recent.map(({ file }) => readStored(store, HOSTS, file, newsSchema).catch(nullIfDamaged)),
  );
  return all.filter((news) => news !== null);
}

export const putGlimpse = (store: Store, key: string, trajectory: Trajectory): Promise<void> =>
  store.put(GLIMPSES, key, JSON.stringify(trajectory));

export const takeGlimpse = (store: Store, key: string): Promise<Trajectory | null> =>
  readStored(store, GLIMPSES, key, trajectorySchema).finally(() => store.remove(GLIMPSES, key));

/** Removes what killed processes have left. */
export async function pruneLive(store: Store): Promise<void> {
  for (const id of [HOSTS, GLIMPSES])
    for (const { file, writtenAt } of await store.files(id))
      if (writtenAt < Date.now() - KEPT_MS) await store.remove(id, file);
}
