/** The page at `/ui`, and what its script reads. These routes are the page's own, and no contract. */
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { HostSilentError } from '../../client/errors';
import { fitting } from '../../client/listing';
import { trajectoryNow } from '../../client/watching';
import { parseInput } from '../../core/parse';
import { isFinal, type Trial } from '../../core/result';
import { groupBy } from '../../core/scoreboard';
import type { Live, TrialDetail } from '../../reports/data';
import { detailOf, readMaterial, withForks } from '../../reports/detail';
import { Families } from '../../reports/forks';
import { builtPage, policyFor } from '../../reports/write';
import { isSilent, readNews } from '../../store/live';
import { Pauses } from '../../store/pauses';
import type { IndexFilter } from '../../store/trial-index';
import type { Gateway } from './gateway';
import { idParams } from './schemas';
import type { Status } from './status';
import { labelQuerySchema, labelsIn } from './v1-routes';

const MAX = { rows: 2000, failures: 100, members: 32, text: 12_000, memberText: 1500 };
/** Summing a large store holds up this process, so the answer is kept for this many times as long as it took. */
const KEPT_TIMES = 50;
const TEMPORAL_PATIENCE_MS = 3000;

const once = z.string('may be given only once').optional();
const querySchema = labelQuerySchema.extend({
  task: once,
  run: once,
  by: z.enum(['step', 'weights']).optional(),
});

export function dashboardRoutes(app: FastifyInstance, gateway: Gateway, status: Status): void {
  const { trials, listing } = gateway;
  const sums = new Map<string, unknown>();

  /** The index is as good as it was, while Temporal is away. */
  const patiently = <T>(ask: () => Promise<T>): Promise<T | undefined> =>
    trials.client.withDeadline(Date.now() + TEMPORAL_PATIENCE_MS, ask).catch(() => undefined);

  async function filterOf(
    request: FastifyRequest,
  ): Promise<IndexFilter & { by?: 'step' | 'weights' | undefined }> {
    const { task, run, by, ...query } = parseInput(querySchema, request.query, 'Invalid filter');
    await listing.refresh(TEMPORAL_PATIENCE_MS);
    return { ...(await listing.indexFilter({ labels: labelsIn(query), task, run })), by };
  }

  function summed({ url }: FastifyRequest, work: () => unknown): unknown {
    if (sums.has(url)) return sums.get(url);
    const startedAt = performance.now();
    sums.set(url, work());
    setTimeout(() => sums.delete(url), KEPT_TIMES * (performance.now() - startedAt)).unref();
    return sums.get(url);
  }

  async function detail(trial: Trial, maxLength: number, families?: Families): Promise<TrialDetail> {
    const notes: string[] = [];
    const live = (): ReturnType<typeof trajectoryNow> =>
      trajectoryNow(trials, trial.id).catch((error: unknown) => {
        if (!(error instanceof HostSilentError)) throw error;
        notes.push(error.message);
        return null;
      });
    const read = await readMaterial(trials.store, trial, isFinal(trial) ? undefined : live());
    const material = await withForks(trials.store, read, families);
    return detailOf({ ...material, notes: [...material.notes, ...notes] }, maxLength);
  }

  app.get('/ui/', (_request, reply) => reply.redirect('../ui'));
  app.get('/ui', async (_request, reply) => {
    const [script, style] = await builtPage('dashboard');
    const policy = `${policyFor(script, style)}; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'`;
    return reply.type('text/html; charset=utf-8').header('content-security-policy', policy)
      .send(`<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>trialflow</title>
<link rel="icon" href="data:,">
<style>${style}</style>
<main><p class="empty">Loading… This page needs JavaScript.</p></main>
<script>${script}</script>
</html>
`);
  });

  app.get('/ui/api/overview', async (request): Promise<Live> => {
    const [filter, news, health, queue, pauses] = await Promise.all([
      filterOf(request),
      readNews(trials.store),
      status.health(),
      patiently(status.queue),
      new Pauses(trials.store, trials.taskQueue).list(),
    ]);
    const latestFirst = news.toSorted((a, b) => b.at.localeCompare(a.at));
    const hosts = [...groupBy(latestFirst, ({ host }) => host).values()].flatMap((own) => own.slice(0, 1));
    const live = news.flatMap((each) =>
      isSilent(each) ? [] : each.trials.map((trial) => ({ ...trial, host: each.host })),
    );
    return {
      now: Date.now(),
      health,
      queued: queue?.length ?? -1,
      hosts: hosts
        .map(({ trials: _, ...host }) => ({ ...host, silent: isSilent(host) }))
        .sort((a, b) => a.host.localeCompare(b.host)),
      trials: [...new Map(live.map((trial) => [trial.id, trial])).values()].filter(fitting(filter)),
      failures: listing.index.rows({ ...filter, status: 'failed' }, MAX.failures),
      pauses,
    };
  });

  app.get('/ui/api/steps', async (request) => {
    const filter = await filterOf(request);
    return summed(request, () => {
      const steps = listing.index.steps(filter, filter.by ?? 'step');
      const others =
        filter.by === undefined && steps.length === 0 ? listing.index.steps(filter, 'weights') : [];
      return others.length > 0 ? { by: 'weights', steps: others } : { by: filter.by ?? 'step', steps };
    });
  });

  app.get('/ui/api/tasks', async (request) => {
    const filter = await filterOf(request);
    return summed(request, () => listing.index.tasks(filter));
  });

  app.get('/ui/api/trials', async (request) => {
    const rows = listing.index.rows(await filterOf(request), MAX.rows + 1);
    return { trials: rows.slice(0, MAX.rows), more: rows.length > MAX.rows };
  });

  app.get('/ui/api/trials/:id', async (request) => {
    const trial = await trials.get(parseInput(idParams, request.params, 'Invalid id').id);
    // A link may lead here before any list has asked for the trial's forks.
    await listing.refresh(TEMPORAL_PATIENCE_MS);
    const families = new Families(trials.store, (id) => listing.index.forks(id, MAX.rows));
    return {
      detail: await detail(trial, MAX.text, families),
      group: trial.group === null ? [] : listing.index.rows({ groups: [trial.group] }, MAX.rows).reverse(),
      temporal_url: gateway.temporalUi && `${gateway.temporalUi}/${trial.id}`,
    };
  });

  app.get('/ui/api/groups/:id', async (request) => {
    const { id } = parseInput(idParams, request.params, 'Invalid id');
    const members = await listing.list({ groups: [id], limit: MAX.members });
    members.sort((a, b) => a.id.localeCompare(b.id, 'en', { numeric: true }));
    return Promise.all(members.map((member) => detail(member, MAX.memberText)));
  });
}
