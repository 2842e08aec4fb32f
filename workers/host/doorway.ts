/** Where gateways and the TypeScript client reach the external agents of this process. `client/doors.ts` is the other end. */
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { Readable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { z } from 'zod';
import type { Doorway, ExternalLoop } from '../../activities/agent/external';
import { sha256 } from '../../core/digest';
import { InputError, messageOf } from '../../core/errors';
import {
  commandNumberSchema,
  fileSchema,
  MAX_ORDER_MIB,
  orderSchema,
  REFUSALS,
  SandboxError,
} from '../../core/orders';
import { parseInput } from '../../core/parse';
import { DOOR_KEY_HEADER } from '../../store/doors';
import { untilAborted } from '../../system/shared-work';
import { authorize, type Access } from '../access';
import { hangUp, HttpError, listen } from '../http';

export interface DoorwaySettings {
  host: string;
  port: number;
  /** As others reach it. */
  url: string | undefined;
  access: Access;
}

const callSchema = z.object({
  id: z.string(),
  isKeyed: z.boolean(),
  path: z.string(),
  headers: z.record(z.string(), z.string()),
  body: z.string().transform((text) => Buffer.from(text)),
});

const read = <S extends z.ZodType>(schema: S, value: unknown): z.output<S> =>
  parseInput(schema, value, 'Invalid request');

export class HostDoorway implements Doorway {
  /** By the digest of their keys, so that a look-up's time says nothing of them. */
  private readonly loops = new Map<string, ExternalLoop>();
  private started?: Promise<{ app: FastifyInstance; url: string }>;

  constructor(private readonly settings: DoorwaySettings) {}

  /** Only the first call listens. A host that runs no external agent need not make it. */
  start(): Promise<{ app: FastifyInstance; url: string }> {
    return (this.started ??= this.listen());
  }

  async open(loop: ExternalLoop, until: AbortSignal): ReturnType<Doorway['open']> {
    const [{ url }, key] = [await this.start(), randomBytes(24).toString('hex')];
    until.throwIfAborted();
    this.loops.set(sha256(key), loop);
    until.addEventListener('abort', () => this.loops.delete(sha256(key)));
    const isPrivate = this.settings.access.onLoopback && this.settings.url === undefined;
    return { url, key, ...(isPrivate && { machine: hostname() }) };
  }

  async close(): Promise<void> {
    await this.started?.then(({ app }) => app.close()).catch(() => undefined);
  }

  private async listen(): Promise<{ app: FastifyInstance; url: string }> {
    const { host, port, access } = this.settings;
    const app = (await import('fastify')).fastify({
      bodyLimit: 4 * MAX_ORDER_MIB * 2 ** 20,
      forceCloseConnections: true,
    });
    // Finds a gateway whose machine has vanished, and which would otherwise seem to be waiting.
    app.server.on('connection', (socket) => socket.setKeepAlive(true, 30_000));
    app.addContentTypeParser('application/octet-stream', (_request, _payload, done) => done(null));
    app.addHook('onRequest', (request, _reply, done) => {
      authorize(access, request);
      this.loopOf(request);
      done();
    });
    app.setErrorHandler((error, _request, reply) => {
      const code = error instanceof SandboxError ? error.code : undefined;
      const status = code ? REFUSALS[code] : error instanceof HttpError ? error.statusCode : 410;
      return reply.code(status).send({ error: { message: messageOf(error), code } });
    });

    const route =
      <T>(serve: (loop: ExternalLoop, request: FastifyRequest, hungUp: AbortSignal) => Promise<T> | T) =>
      (request: FastifyRequest, reply: FastifyReply): Promise<T> | T => {
        const loop = this.loopOf(request);
        const hungUp = hangUp(reply);
        void loop.visit(() => untilAborted(finished(reply.raw), hungUp)).catch(() => undefined);
        return serve(loop, request, hungUp);
      };
    app.get(
      '/briefing',
      route((loop) => loop.briefing()),
    );
    app.put(
      '/commands',
      route((loop, { query, body }) =>
        loop.run(read(z.object({ n: commandNumberSchema }), query).n, read(orderSchema, body)),
      ),
    );
    app.put(
      '/files',
      route(async (loop, { query, raw }) => {
        await loop.write(read(fileSchema, query), raw.iterator({ destroyOnReturn: false }));
        return {};
      }),
    );
    app.get(
      '/files',
      route(async (loop, { query }) =>
        Readable.from(await loop.read(read(fileSchema, query)), { objectMode: false }),
      ),
    );
    app.post(
      '/model',
      route((loop, { body }, hungUp) => loop.ask(read(callSchema, body), hungUp)),
    );
    app.post(
      '/submit',
      route((loop) => {
        loop.submit();
        return {};
      }),
    );

    const own = new URL(await listen(app, host, port));
    if (['0.0.0.0', '::'].includes(host)) own.hostname = hostname();
    return { app, url: this.settings.url ?? own.origin };
  }

  private loopOf(request: FastifyRequest): ExternalLoop {
    const loop = this.loops.get(sha256(String(request.headers[DOOR_KEY_HEADER])));
    if (!loop) throw new InputError('No running trial has this key.');
    return loop;
  }
}
