import type { FastifyInstance, FastifyReply } from 'fastify';
import type { Registry } from 'prom-client';
import { InputError, messageOf } from '../core/errors';

export class HttpError extends Error {
  constructor(
    readonly statusCode: number,
    message: string,
  ) {
    super(message);
  }
}

/** Aborts when the client hangs up. */
export function hangUp(reply: FastifyReply): AbortSignal {
  const controller = new AbortController();
  if (reply.raw.destroyed || reply.raw.socket?.destroyed) controller.abort();
  reply.raw.once('close', () => controller.abort());
  return controller.signal;
}

export function metricsRoute(app: FastifyInstance, registry: Registry): void {
  app.get('/metrics', async (_request, reply) =>
    reply.type(registry.contentType).send(await registry.metrics()),
  );
}

/** For a supervisor's probes: unlike `/health`, it says nothing of Temporal or of any other process. */
export function liveRoute(app: FastifyInstance): void {
  app.get('/livez', () => ({ status: 'ok' }));
}

/** Returns the server's URL. A trainer opens a step's worth of connections at once, hence the backlog. */
export function listen(app: FastifyInstance, host: string, port: number): Promise<string> {
  return app.listen({ host, port, backlog: 4096 }).catch((error: unknown) => {
    throw new InputError(
      `Cannot listen on ${host}:${port} (${messageOf(error)}). Choose another address or port.`,
    );
  });
}
