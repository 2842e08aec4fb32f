/** The protocol of Harbor's agent server, as miles speaks it. */
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { taskDirIn, TaskNotFoundError } from '../../../activities/task/find';
import { identityOf } from '../../../client/describe';
import { TRIAL_WORKFLOW } from '../../../core/names';
import { parseInput } from '../../../core/parse';
import { openQuery } from '../../../temporal/visibility';
import type { Gateway } from '../gateway';
import { hangUp } from '../../http';
import type { Status } from '../status';
import { Calls, RUN_TRIALS } from './calls';
import { labelValue, MILES_LABEL, Rejection, trialRequestFor } from './request';
import { emptyResponse } from './response';

const flushSchema = z.object({ session_server_instance_id: z.string().min(1) });

export function milesRoutes(app: FastifyInstance, gateway: Gateway, status: Status): void {
  const calls = new Calls(gateway, status);

  app.post('/run', async (request, reply) => {
    try {
      const trial = trialRequestFor(request.body, gateway.miles, gateway.shelf.known);
      if (gateway.tasksDir !== undefined) taskDirIn(gateway.tasksDir, trial.task);
      return await calls.run(trial, hangUp(reply));
    } catch (error) {
      if (!(error instanceof Rejection || error instanceof TaskNotFoundError)) throw error;
      // Stock miles never reads the exit status, so the operator has to see it here.
      gateway.log.warn({ route: '/run' }, error.message);
      const exitStatus = error instanceof Rejection ? error.exitStatus : 'TaskNotFound';
      return emptyResponse(exitStatus, { status: 'failed', error: { kind: 'task', message: error.message } });
    }
  });

  app.post('/flush', async (request) => {
    const { session_server_instance_id } = parseInput(flushSchema, request.body, 'Invalid request');
    return {
      session_server_instance_id,
      cancelled: await calls.flush({ [MILES_LABEL.instance]: labelValue(session_server_instance_id) }),
    };
  });

  app.post('/flush_all', async () => ({ cancelled: await calls.flush(RUN_TRIALS) }));

  app.get('/clients', async () => {
    const { client, taskQueue } = gateway.trials;
    const clients = new Map<
      string,
      { session_server_id?: string; session_server_instance_id: string | null; trials: number }
    >();
    for await (const trial of client.workflow.list({
      query: openQuery({ type: TRIAL_WORKFLOW, labels: RUN_TRIALS, taskQueue }),
    })) {
      const { [MILES_LABEL.server]: server, [MILES_LABEL.instance]: instance = null } =
        identityOf(trial).labels;
      const key = JSON.stringify([server, instance]);
      clients.set(key, {
        session_server_id: server,
        session_server_instance_id: instance,
        trials: (clients.get(key)?.trials ?? 0) + 1,
      });
    }
    return { clients: [...clients.values()] };
  });
}
