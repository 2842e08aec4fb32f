import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { FILE } from '../../activities/store/store';
import { taskDirIn } from '../../activities/task/runnable';
import { offersTools } from '../../activities/task/task';
import { checkSelection } from '../../activities/tools/registry';
import { cancelLabelled } from '../../activities/visibility';
import { describe } from '../../client/describe';
import { NotFoundError } from '../../client/errors';
import { Groups } from '../../client/groups';
import { listTrials } from '../../client/listing';
import type { Final, Runs } from '../../client/runs';
import { InputError } from '../../core/errors';
import type { GroupSpec } from '../../core/group';
import { labelsFromTerms } from '../../core/names';
import { parseInput } from '../../core/parse';
import { labelsSchema, parseTrialId, type TrialSpec } from '../../core/request';
import { STATUSES } from '../../core/result';
import type { Gateway } from './gateway';
import { longPoll, type WithId } from './requests';
import type { Status } from './status';

const STORED_FILES = [
  { route: 'trajectory', file: FILE.trajectory, type: 'application/json' },
  { route: FILE.routedExperts, file: FILE.routedExperts, type: 'application/octet-stream' },
  { route: 'patch', file: FILE.finalPatch, type: 'application/octet-stream' },
];

const term = z.string().regex(/^[^=]+=/, 'must have the form key=value');
export const labelQuerySchema = z.strictObject({
  label: z
    .union([term, z.array(term)])
    .optional()
    .describe('key=value. Repeat it; all must match.'),
});
export const listQuerySchema = labelQuerySchema.extend({
  status: z.enum(STATUSES).optional(),
  limit: z.coerce.number().int().min(1).max(10_000).default(100),
  offset: z.coerce.number().int().min(0).default(0),
});

function labelsIn({ label = [] }: z.output<typeof labelQuerySchema>): Record<string, string> {
  const terms = [...new Set([label].flat())];
  const labels = parseInput(labelsSchema, labelsFromTerms(terms), 'Invalid label');
  if (Object.keys(labels).length < terms.length)
    throw new InputError('Invalid label: a key is given twice, and no trial has both values.');
  return labels;
}

/** PUT, GET and DELETE, alike for trials and groups. */
function lifecycleRoutes<Result extends Final, Pending extends { status: string }>(
  app: FastifyInstance,
  gateway: Gateway,
  status: Status,
  runs: Runs<Result, Pending>,
): void {
  const path = `/v1/${runs.kind}s/:id`;
  const origin = { timeouts: gateway.timeouts };

  app.put<WithId>(path, async (request, reply) => {
    const { id } = request.params;
    const spec: TrialSpec & Partial<GroupSpec> = runs.parse(id, request.body, origin);
    try {
      // A gateway without the tasks leaves this to the host that admits the trial.
      const dir = gateway.tasksDir === undefined ? undefined : taskDirIn(gateway.tasksDir, spec.task);
      const isOpen = spec.agent.name === 'tool' && dir !== undefined && offersTools(dir);
      checkSelection(spec, isOpen ? undefined : gateway.toolsPool);
      await status.makeRoom((spec.n ?? 1) + (spec.oversample ?? 0));
    } catch (refusal) {
      // Only a new one is refused: sending a request again must always be safe.
      await runs.get(id).catch((error: unknown) => {
        throw error instanceof NotFoundError ? refusal : error;
      });
    }
    const created = await runs.submit(id, spec, origin);
    return reply.code(created ? 201 : 200).send(await runs.get(id));
  });

  app.get<WithId>(path, (request, reply) =>
    longPoll(request, reply, gateway.closing, (signal) => runs.wait(request.params.id, signal)),
  );

  app.delete<WithId>(path, async (request, reply) => {
    const { id } = request.params;
    const type = (await describe(runs.client, parseTrialId(id)))?.type ?? runs.kind;
    if (type !== runs.kind) throw new NotFoundError(`"${id}" is a ${type}, not a ${runs.kind}.`);
    await runs.cancelEvenIfEarly(id);
    const state = await runs.get(id);
    return reply.code(runs.isFinal(state) ? 200 : 202).send(state);
  });
}

export function v1Routes(app: FastifyInstance, gateway: Gateway, status: Status): void {
  const { trials } = gateway;
  lifecycleRoutes(app, gateway, status, trials);
  lifecycleRoutes(app, gateway, status, new Groups(trials));

  app.get('/v1/trials', async (request) => {
    const query = parseInput(listQuerySchema, request.query, 'Invalid query');
    const end = query.offset + query.limit;
    const found = await listTrials(trials, { labels: labelsIn(query), status: query.status, limit: end + 1 });
    return { trials: found.slice(query.offset, end), next_offset: found.length > end ? end : null };
  });

  app.delete('/v1/trials', async (request) => {
    const labels = labelsIn(parseInput(labelQuerySchema, request.query, 'Invalid query'));
    if (Object.keys(labels).length === 0)
      throw new InputError('Say which trials to cancel, with ?label=key=value.');
    const ids = await cancelLabelled(trials.client, trials.store, trials.taskQueue, labels);
    return { cancelled: ids.length, ids };
  });

  for (const { route, file, type } of STORED_FILES) {
    app.get<WithId>(`/v1/trials/:id/${route}`, async (request, reply) => {
      const trial = await trials.get(request.params.id);
      const bytes = await trials.store.get(trial.id, file);
      if (!bytes) throw new NotFoundError(`The trial "${trial.id}" is ${trial.status} and has no ${route}.`);
      return reply.type(type).send(bytes);
    });
  }
}
