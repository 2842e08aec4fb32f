import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { taskDirIn } from '../../activities/task/find';
import { offersTools } from '../../activities/task/task';
import { checkSelection } from '../../activities/tools/registry';
import { describe } from '../../client/describe';
import { NotFoundError } from '../../client/errors';
import { Groups } from '../../client/groups';
import type { Final, Runs } from '../../client/runs';
import { membersAtFirst } from '../../core/advantages';
import { InputError } from '../../core/errors';
import { groupRequestSchema, groupResultSchema, pendingGroupSchema, type GroupSpec } from '../../core/group';
import { digestIn, GROUP_LABEL, labelsFromTerms, RUN_LABEL } from '../../core/names';
import { parseInput } from '../../core/parse';
import type { PinnedTask } from '../../core/origin';
import { labelsSchema, trialRequestSchema, type TrialSpec } from '../../core/request';
import { pendingTrialSchema, STATUSES, trialResultSchema } from '../../core/result';
import { completeFork } from '../../store/forks';
import { FILE } from '../../store/store';
import { cancelLabelled } from '../../temporal/visibility';
import type { Gateway } from './gateway';
import { longPoll, waitSchema } from './requests';
import { bytes, failure, idParams, type Api } from './schemas';
import type { Status } from './status';

export const TRIAL = {
  name: 'Trial',
  request: trialRequestSchema.meta({ id: 'TrialRequest', description: 'Unknown keys are refused.' }),
  state: z.xor([
    trialResultSchema.meta({ id: 'TrialResult' }),
    pendingTrialSchema.meta({ id: 'PendingTrial' }),
  ]),
};
const GROUP = {
  name: 'Group',
  request: groupRequestSchema.meta({ id: 'GroupRequest', description: 'Unknown keys are refused.' }),
  state: z.xor([
    groupResultSchema.meta({ id: 'GroupResult' }),
    pendingGroupSchema.meta({ id: 'PendingGroup' }),
  ]),
};
const cancelledSchema = z.object({ cancelled: z.int(), ids: z.array(z.string()) }).meta({ id: 'Cancelled' });

const STORED_FILES = [
  {
    route: FILE.routedExperts,
    file: FILE.routedExperts,
    operationId: 'getRoutedExperts',
    summary: 'Rows × layers × top_k.',
    answer: bytes('A NumPy file.'),
  },
  {
    route: 'patch',
    file: FILE.finalPatch,
    operationId: 'getPatch',
    summary: "The agent's work.",
    answer: bytes('A binary git patch.'),
  },
];

const term = z.string().regex(/^[^=]+=/, 'must have the form key=value');
export const labelQuerySchema = z.strictObject({
  label: z
    .union([term, z.array(term)])
    .optional()
    .describe('key=value. Repeat it; all must match.'),
});
const listQuerySchema = labelQuerySchema.extend({
  status: z.enum(STATUSES).optional(),
  task: z.string().optional(),
  run: z.string().optional().describe('The name of a "trialflow run".'),
  min_reward: z.coerce.number().optional(),
  max_reward: z.coerce.number().optional(),
  limit: z.coerce.number().int().min(1).max(10_000).default(100),
  offset: z.coerce.number().int().min(0).default(0),
});

export function labelsIn({ label = [] }: z.output<typeof labelQuerySchema>): Record<string, string> {
  const terms = [...new Set([label].flat())];
  const labels = parseInput(labelsSchema, labelsFromTerms(terms), 'Invalid label');
  if (Object.keys(labels).length < terms.length)
    throw new InputError('Invalid label: a key is given twice, and no trial has both values.');
  return labels;
}

/** PUT, GET and DELETE, alike for trials and groups. */
function lifecycleRoutes<Result extends Final, Pending extends { status: string }>(
  app: Api,
  gateway: Gateway,
  status: Status,
  runs: Runs<Result, Pending>,
  kind: { name: string; request: z.ZodType; state: z.ZodType },
): void {
  const path = `/v1/${runs.kind}s/:id`;
  const origin = { timeouts: gateway.timeouts };

  const submit = {
    operationId: `submit${kind.name}`,
    summary: 'Starts it and answers at once.',
    params: idParams,
    body: kind.request,
    response: {
      200: kind.state.describe('The same request had started it already.'),
      201: kind.state.describe('Started.'),
      409: failure('The id belongs to another request.'),
      413: failure('The body is too large.'),
      429: failure('The queue is full.'),
    },
  };
  const preValidation = async (request: FastifyRequest): Promise<void> => {
    request.body = await completeFork(runs.store, (request.params as { id: string }).id, request.body);
  };
  app.put(path, { schema: submit, preValidation }, async (request, reply) => {
    const { id } = request.params;
    const spec: TrialSpec & Partial<GroupSpec> = runs.parse(id, request.body, origin);
    let pinned: PinnedTask | undefined;
    try {
      gateway.shelf.assertKnown(spec.agent.name);
      // A gateway without the tasks leaves this to the host that admits the trial.
      const isStored = digestIn(spec.task) !== undefined || spec.fork_of !== undefined;
      if (isStored && !spec.fork_of) pinned = await gateway.pins.find(undefined, spec.task);
      const dir =
        isStored || gateway.tasksDir === undefined ? undefined : taskDirIn(gateway.tasksDir, spec.task);
      const isOpen = spec.agent.name === 'tool' && (dir === undefined ? isStored : offersTools(dir));
      checkSelection(spec, isOpen ? undefined : gateway.toolsPool);
      await status.makeRoom(membersAtFirst(spec));
    } catch (refusal) {
      // Only a new one is refused: sending a request again must always be safe.
      await runs.get(id).catch((error: unknown) => {
        throw error instanceof NotFoundError ? refusal : error;
      });
    }
    if (!spec.fork_of) pinned ??= await gateway.pins.pinNamed(gateway.tasksDir, spec.task);
    const { [RUN_LABEL]: run, [GROUP_LABEL]: group } = spec.labels;
    const batch = run !== undefined && spec.n === undefined && { run, group };
    const created = await runs.start(id, spec, { ...origin, pinned, ...batch });
    return reply.code(created ? 201 : 200).send(await runs.get(id));
  });

  const get = {
    operationId: `get${kind.name}`,
    summary: 'The result, or the state so far.',
    params: idParams,
    querystring: waitSchema,
    response: { 200: kind.state.describe('Final unless queued or running.') },
  };
  app.get(path, { schema: get }, (request, reply) =>
    longPoll(request.query.wait, reply, gateway.closing, (signal) => runs.wait(request.params.id, signal)),
  );

  const cancel = {
    operationId: `cancel${kind.name}`,
    summary: 'Cancels it, even if it is submitted a little later.',
    params: idParams,
    response: {
      200: kind.state.describe('It has ended.'),
      202: kind.state.describe('It is being cleaned up.'),
    },
  };
  app.delete(path, { schema: cancel }, async (request, reply) => {
    const { id } = request.params;
    const type = (await describe(runs.client, id))?.type ?? runs.kind;
    if (type !== runs.kind) throw new NotFoundError(`"${id}" is a ${type}, not a ${runs.kind}.`);
    await runs.cancelEvenIfEarly(id);
    const state = await runs.get(id);
    return reply.code(runs.isFinal(state) ? 200 : 202).send(state);
  });
}

export function v1Routes(app: Api, gateway: Gateway, status: Status): void {
  const { trials } = gateway;
  lifecycleRoutes(app, gateway, status, trials, TRIAL);
  lifecycleRoutes(app, gateway, status, new Groups(trials), GROUP);

  const list = {
    operationId: 'listTrials',
    summary: 'Unfinished trials, then finished ones, each newest first.',
    querystring: listQuerySchema,
    response: {
      200: z.object({ trials: z.array(TRIAL.state), next_offset: z.int().nullable() }).describe('One page.'),
    },
  };
  app.get('/v1/trials', { schema: list }, async ({ query }) => {
    const { status, task, run, limit, offset, min_reward: minReward, max_reward: maxReward } = query;
    const filter = { labels: labelsIn(query), status, task, run, minReward, maxReward };
    const found = await gateway.listing.list({ ...filter, offset, limit: limit + 1 });
    return { trials: found.slice(0, limit), next_offset: found.length > limit ? offset + limit : null };
  });

  const cancel = {
    operationId: 'cancelLabelled',
    summary: 'Cancels the trials and groups that have these labels.',
    querystring: labelQuerySchema,
    response: { 200: cancelledSchema.describe('The trials.') },
  };
  app.delete('/v1/trials', { schema: cancel }, async ({ query }) => {
    const labels = labelsIn(query);
    if (Object.keys(labels).length === 0)
      throw new InputError('Say which trials to cancel, with ?label=key=value.');
    const ids = await cancelLabelled(trials.client, trials.store, trials.taskQueue, labels);
    return { cancelled: ids.length, ids };
  });

  for (const { route, file, answer, ...about } of STORED_FILES) {
    const schema = { ...about, params: idParams, response: { 200: answer } };
    app.get(`/v1/trials/:id/${route}`, { schema }, async (request, reply) => {
      const trial = await trials.get(request.params.id);
      const isPatch = file === FILE.finalPatch;
      const stored = await trials.store.download(trial.id, file);
      const why = isPatch && 'no_patch' in trial ? `: ${trial.no_patch ?? ''}` : '.';
      if (!stored)
        throw new NotFoundError(`The trial "${trial.id}" is ${trial.status} and has no ${route}${why}`);
      return reply.type('application/octet-stream').send(stored);
    });
  }
}
