/** What a trainer needs around a weight update: the tokens, and a way to hold sampling. */
import { z } from 'zod';
import { Pauses } from '../../store/pauses';
import { FILE } from '../../store/store';
import { NotFoundError } from '../../client/errors';
import { sequencesOf, tokensOf } from '../../client/tokens';
import { awaitCalls } from '../../client/watching';
import { labelsSchema } from '../../core/request';
import { tokensSchema } from '../../core/tokens';
import type { Gateway } from './gateway';
import { bytes, idParams, type Api } from './schemas';

const pauseRequestSchema = z
  .strictObject({ labels: labelsSchema.default({}).describe('None means every trial.') })
  .meta({ id: 'PauseRequest' });
const pausesSchema = z
  .object({ paused: z.array(labelsSchema), calls_under_way: z.int().optional().describe('After a wait.') })
  .meta({ id: 'Pauses' });

const sequenceSchema = tokensSchema.meta({ id: 'Tokens' });

export function tokenRoutes(app: Api, { trials, log }: Gateway): void {
  const tokens = {
    operationId: 'getTokens',
    summary: 'What a trainer learns from: the main sequence.',
    params: idParams,
    response: { 200: sequenceSchema.describe('Of a finished trial.') },
  };
  app.get('/v1/trials/:id/tokens', { schema: tokens }, (request) => tokensOf(trials, request.params.id));

  const sequences = {
    operationId: 'getSequences',
    summary: 'Every sequence, in the order they began.',
    params: idParams,
    response: { 200: z.object({ sequences: z.array(sequenceSchema) }).describe('Of a finished trial.') },
  };
  app.get('/v1/trials/:id/sequences', { schema: sequences }, async (request) => ({
    sequences: await sequencesOf(trials, request.params.id),
  }));

  const routing = {
    operationId: 'getSequenceRoutedExperts',
    summary: 'The routed experts of a sequence other than the main one.',
    params: idParams.extend({ index: z.coerce.number().int().min(0) }),
    response: { 200: bytes('A NumPy file.') },
  };
  app.get(
    `/v1/trials/:id/sequences/:index/${FILE.routedExperts}`,
    { schema: routing },
    async ({ params }, reply) => {
      const { id } = await trials.get(params.id);
      const stored = await trials.store.download(id, FILE.routedExpertsOf(params.index));
      if (!stored)
        throw new NotFoundError(`The trial "${id}" has no routed experts for sequence ${params.index}.`);
      return reply.type('application/octet-stream').send(stored);
    },
  );

  const pauses = new Pauses(trials.store, trials.taskQueue);
  const response = { 200: pausesSchema.describe('The labels of each pause in force.') };
  const list = { operationId: 'listPauses', summary: 'The pauses in force.', response };
  app.get('/v1/pause', { schema: list }, async () => ({ paused: await pauses.list() }));

  const body = z.preprocess((given) => given ?? {}, pauseRequestSchema);
  const pause = {
    operationId: 'pause',
    summary: 'Holds trials before their next model call.',
    querystring: z.object({
      wait: z.coerce
        .number()
        .min(0)
        .max(3600)
        .optional()
        .describe('Seconds to wait for the calls under way.'),
    }),
    body,
    response,
  };
  app.post('/v1/pause', { schema: pause }, async ({ body: { labels }, query: { wait } }) => {
    log.info({ labels }, 'pause');
    const paused = await pauses.pause(labels);
    return { paused, ...(wait !== undefined && { calls_under_way: await awaitCalls(trials, labels, wait) }) };
  });
  const resume = {
    operationId: 'resume',
    summary: 'Ends pauses, and gives those that still hold.',
    body,
    response,
  };
  app.post('/v1/resume', { schema: resume }, async ({ body: { labels } }) => {
    const paused = await pauses.resume(labels);
    log.info({ labels, still_paused: paused }, 'resume');
    return { paused };
  });
}
