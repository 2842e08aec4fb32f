import { fastify, type FastifyInstance } from 'fastify';
import { TaskNotFoundError } from '../../activities/task/find';
import { TooLargeError } from '../../activities/task/upload';
import { ConflictError, HostSilentError, HostUnreachableError, NotFoundError } from '../../client/errors';
import { isTemporalOutage } from '../../client/waiting';
import { InputError, messageOf } from '../../core/errors';
import { REFUSALS, SandboxError } from '../../core/orders';
import { DamagedError } from '../../core/stored';
import { authorize } from '../access';
import { HttpError, liveRoute, metricsRoute } from '../http';
import { dashboardRoutes } from './dashboard';
import type { Gateway } from './gateway';
import { loopRoutes } from './loop-routes';
import { milesRoutes } from './miles/routes';
import { hearOut } from './requests';
import { documentedRoutes } from './schemas';
import { Status } from './status';
import { taskRoutes } from './task-routes';
import { tokenRoutes } from './token-routes';
import { v1Routes } from './v1-routes';
import { watchRoutes } from './watch-routes';

/** A `/run` body holds a whole dataset row, gold patch and test lists included. */
const MAX_BODY_MIB = 32;
/** Finds the connections of a trainer whose machine vanished, which then count as hang-ups. */
const KEEPALIVE_MS = 30_000;

function statusFor(error: unknown): number {
  if (error instanceof SandboxError) return REFUSALS[error.code];
  if (error instanceof TooLargeError) return 413;
  // Not a 5xx, which clients would retry.
  if (error instanceof HostUnreachableError) return 424;
  if (error instanceof NotFoundError || error instanceof TaskNotFoundError) return 404;
  if (error instanceof ConflictError) return 409;
  if (error instanceof DamagedError) return 500;
  if (error instanceof InputError) return 400;
  if (isTemporalOutage(error) || error instanceof HostSilentError) return 503;
  return (error as { statusCode?: number }).statusCode ?? 500;
}

export function createServer(gateway: Gateway): FastifyInstance {
  const app = fastify({
    bodyLimit: MAX_BODY_MIB * 2 ** 20,
    routerOptions: { maxParamLength: 1000 },
    forceCloseConnections: 'idle',
  });
  app.server.on('connection', (socket) => socket.setKeepAlive(true, KEEPALIVE_MS));
  app.addHook('onRequest', (request, reply, done) => {
    // A model's text is served as it is, and no browser may take it for a page or a script.
    void reply.header('x-content-type-options', 'nosniff');
    authorize(gateway.access, request);
    done();
  });
  // A kept-alive connection would hold the stopping server open.
  app.addHook('onSend', (_request, reply, _payload, done) => {
    if (gateway.closing.aborted) void reply.header('connection', 'close');
    done();
  });

  // JSON only, since that is what a web page cannot send unasked. Clients send the header with no body too.
  const parseJson = app.getDefaultJsonParser('error', 'ignore');
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('application/json', { parseAs: 'string' }, (request, body: string, done) =>
    body === '' ? done(null) : void parseJson(request, body, done),
  );

  app.setErrorHandler(async (error, request, reply) => {
    const status = statusFor(error);
    if (status !== 401) await hearOut(request);
    if (status >= 500) gateway.log.error({ route: request.routeOptions.url, status }, messageOf(error));
    if (status === 429 || status === 503) void reply.header('retry-after', 1);
    if (status === 401) void reply.header('www-authenticate', 'Bearer');
    // OpenAI's and Anthropic's clients take a 409 for a lock.
    if (status === 409) void reply.header('x-should-retry', 'false');
    const message = {
      413:
        error instanceof InputError
          ? undefined
          : `The body is larger than ${request.routeOptions.bodyLimit / 2 ** 20} MiB.`,
      415: 'Send JSON, with Content-Type: application/json.',
    }[status];
    // Harbor's server answers 422 to a malformed body.
    const code = status === 400 && !request.url.startsWith('/v1/') ? 422 : status;
    const more = error instanceof SandboxError && { code: error.code };
    return reply.code(code).send({ error: { message: message ?? messageOf(error), ...more } });
  });
  app.setNotFoundHandler((request) => {
    throw new HttpError(404, `There is no route ${request.method} ${request.url}. See /v1/openapi.json.`);
  });

  const status = new Status(gateway);
  app.get('/health', async (_request, reply) => {
    const health = await status.health();
    return reply.code(health === 'ok' ? 200 : 503).send({ status: health });
  });
  liveRoute(app);
  metricsRoute(app, gateway.registry);
  documentedRoutes(app, (api) => {
    v1Routes(api, gateway, status);
    watchRoutes(api, gateway);
    tokenRoutes(api, gateway);
    loopRoutes(api, gateway);
    taskRoutes(api, gateway);
  });
  dashboardRoutes(app, gateway, status);
  milesRoutes(app, gateway, status);
  return app;
}
