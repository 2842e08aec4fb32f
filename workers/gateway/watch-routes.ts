/** What a trial was asked, is doing and was told. */
import { z } from 'zod';
import { NotFoundError } from '../../client/errors';
import { checkpointsOf, requestOf, trajectoryNow } from '../../client/watching';
import { checkpointsSchema, isFinal } from '../../core/result';
import { trajectorySchema } from '../../core/trajectory';
import { storedRequestSchema } from '../../store/requests';
import { FILE, readVerifierOutput } from '../../store/store';
import type { Gateway } from './gateway';
import { idParams, type Api } from './schemas';

export function watchRoutes(app: Api, { trials }: Gateway): void {
  const trajectory = {
    operationId: 'getTrajectory',
    summary: 'Messages, commands and snapshots.',
    params: idParams,
    response: { 200: trajectorySchema.meta({ id: 'Trajectory' }).describe('Those so far, while it runs.') },
  };
  app.get('/v1/trials/:id/trajectory', { schema: trajectory }, async ({ params: { id } }, reply) => {
    const { status } = await trials.get(id);
    const found = (await trials.store.download(id, FILE.trajectory)) ?? (await trajectoryNow(trials, id));
    if (!found) throw new NotFoundError(`The trial "${id}" is ${status} and has no trajectory.`);
    return reply.type('application/json').send(found);
  });

  const tools = z
    .array(z.looseObject({}))
    .nullable()
    .describe('As the policy got them. Null until the trial has ended.');
  const request = {
    operationId: 'getRequest',
    summary: 'What was asked.',
    params: idParams,
    response: { 200: storedRequestSchema.extend({ tools }).describe('Once a worker has read it.') },
  };
  app.get('/v1/trials/:id/request', { schema: request }, ({ params }) => requestOf(trials, params.id));

  const checkpoints = {
    operationId: 'getCheckpoints',
    summary: 'The turns that it can be forked at.',
    params: idParams,
    response: { 200: checkpointsSchema.describe('Those so far, while it runs.') },
  };
  app.get('/v1/trials/:id/checkpoints', { schema: checkpoints }, ({ params }) =>
    checkpointsOf(trials, params.id),
  );

  const verifier = {
    operationId: 'getVerifierOutput',
    summary: 'What the verifier printed.',
    params: idParams,
    response: { 200: { description: 'Of a finished trial.', content: { 'text/plain': { schema: {} } } } },
  };
  app.get('/v1/trials/:id/verifier', { schema: verifier }, async ({ params: { id } }, reply) => {
    const trial = await trials.get(id);
    if (!isFinal(trial))
      throw new NotFoundError(
        `The trial "${id}" is ${trial.status}, and has no verifier output until it ends.`,
      );
    return reply.type('text/plain; charset=utf-8').send(await readVerifierOutput(trials.store, trial));
  });
}
