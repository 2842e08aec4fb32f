/** The commands, files and model calls of an external agent, passed on to its host. */
import type { FastifyReply } from 'fastify';
import { randomUUID } from 'node:crypto';
import { z } from 'zod';
import { HOLDS } from '../../activities/relay/dialects';
import { LIMITS } from '../../activities/relay/protocol';
import { Doors, type Target } from '../../client/doors';
import { sha256 } from '../../core/digest';
import { messageOf } from '../../core/errors';
import {
  briefingSchema,
  commandNumberSchema,
  fileSchema,
  MAX_FILE_MIB,
  orderSchema,
  outcomeSchema,
  SandboxError,
} from '../../core/orders';
import { HttpError } from '../http';
import type { Gateway } from './gateway';
import { longPoll, takeStreams, waitSchema } from './requests';
import { bytes, failure, idParams, type Api } from './schemas';
import { TRIAL } from './v1-routes';

/** Proxies drop a request that is silent for a minute. An error that comes before the first beat keeps its status. */
const BEAT_MS = 45_000;
/** Those by which a program says what a call is for. */
const PURPOSE_HEADERS = ['x-codex-turn-metadata', 'x-claude-code-agent-id', 'x-openai-subagent'];

const stepQuery = z.object({
  step: z.coerce
    .number()
    .int()
    .min(0)
    .optional()
    .describe("Of the task's steps, from 0. Once it has ended, the answer is 409."),
});
const patientQuery = stepQuery.extend({
  wait: z.coerce
    .number()
    .positive()
    .max(3600)
    .optional()
    .describe('Seconds after which to answer 202. Ask again then.'),
});
const fileQuery = fileSchema.extend(stepQuery.shape);
const ENDED = { 409: failure('The agent has ended, with the code "ended", or is not external.') };
const UNFINISHED = { 202: z.object({}).describe('The wait is over.') };

export function loopRoutes(app: Api, { trials, closing }: Gateway): void {
  const doors = new Doors(trials);
  app.addHook('onClose', () => doors.close());

  /** Gives null if `wait` ends first. */
  async function pass<T>(
    id: string,
    { step, wait }: z.output<typeof patientQuery>,
    reply: FastifyReply,
    use: (target: Target) => Promise<T>,
  ): Promise<T | null> {
    return longPoll(wait ?? null, reply, closing, (signal) =>
      use({ id, step, signal }).catch((error: unknown) => {
        if (!signal.aborted) throw error;
        if (wait === undefined || closing.aborted)
          throw new HttpError(503, 'The gateway is stopping. Ask again.');
        void reply.code(202);
        return null;
      }),
    );
  }

  const sandbox = {
    operationId: 'getSandbox',
    summary: "Waits for an external agent's sandbox, gives its task, and keeps it from idling out.",
    params: idParams,
    querystring: patientQuery,
    response: {
      200: briefingSchema.meta({ id: 'Briefing' }).describe('It is ready.'),
      ...UNFINISHED,
      ...ENDED,
    },
  };
  app.get(
    '/v1/trials/:id/sandbox',
    { schema: sandbox },
    async ({ params, query }, reply) =>
      (await pass(params.id, query, reply, (target) => doors.briefing(target))) ?? {},
  );

  const command = {
    operationId: 'runCommand',
    summary: 'Runs a command once. The same request again gives the same answer, and another is 409.',
    params: idParams.extend({ n: commandNumberSchema }),
    querystring: patientQuery,
    body: orderSchema.meta({ id: 'Command' }),
    response: {
      200: outcomeSchema.meta({ id: 'CommandOutcome' }).describe('It has ended.'),
      ...UNFINISHED,
      ...ENDED,
    },
  };
  app.put(
    '/v1/trials/:id/commands/:n',
    { schema: command },
    async ({ params, query, body }, reply) =>
      (await pass(params.id, query, reply, (target) => doors.run(target, params.n, body))) ?? {},
  );

  const aboutFiles = { params: idParams, querystring: fileQuery };
  const read = {
    operationId: 'readFile',
    summary: `A file of the sandbox, of up to ${MAX_FILE_MIB} MiB.`,
    ...aboutFiles,
    response: { 200: bytes('Its bytes.'), ...ENDED },
  };
  app.get('/v1/trials/:id/files', { schema: read }, async ({ params, query: { step, ...file } }, reply) => {
    const stream = await pass(params.id, { step }, reply, (target) => doors.read(target, file));
    return reply.type('application/octet-stream').send(stream);
  });

  const write = {
    operationId: 'writeFile',
    summary: 'Replaces a file of the sandbox with the bytes of the body, and makes its folder.',
    ...aboutFiles,
    response: { 200: z.object({}).describe('It is written.'), ...ENDED },
  };
  takeStreams(app, (streams) =>
    streams.put(
      '/v1/trials/:id/files',
      { schema: write },
      async ({ params, query: { step, ...file }, raw }, reply) => {
        if (Number(raw.headers['content-length']) > MAX_FILE_MIB * 2 ** 20)
          throw new SandboxError('too_large', `A file may have ${MAX_FILE_MIB} MiB.`);
        await pass(params.id, { step }, reply, (target) => doors.write(target, file, raw));
        return {};
      },
    ),
  );

  const submit = {
    operationId: 'submitWork',
    summary:
      "Ends the agent's phase, and the verifier runs. It is safe to repeat, given the step if there are several.",
    params: idParams,
    querystring: stepQuery.extend(waitSchema.shape),
    response: { 200: TRIAL.state.describe('Final unless it is still running after the wait.') },
  };
  app.post(
    '/v1/trials/:id/submit',
    { schema: submit },
    async ({ params: { id }, query: { step, wait } }, reply) => {
      await pass(id, { step }, reply, (target) => doors.submit(target));
      return longPoll(wait, reply, closing, (signal) => trials.wait(id, signal));
    },
  );

  for (const path of ['/chat/completions', '/responses', '/messages', '/messages/count_tokens', '/models']) {
    const schema = {
      operationId: `model${path.replace(/[/_](\w)/g, (_, letter: string) => letter.toUpperCase())}`,
      summary: "As OpenAI's or Anthropic's route, on the trial's policy.",
      params: idParams,
      querystring: stepQuery,
      response: { 200: z.looseObject({}).describe('Or a stream of events.'), ...ENDED },
    };
    app.route({
      method: path === '/models' ? 'GET' : 'POST',
      url: `/v1/trials/:id/model/v1${path}`,
      schema,
      bodyLimit: LIMITS.bytes,
      async handler({ params, query, headers, body }, reply) {
        const key = headers['idempotency-key'];
        const call = {
          id: key === undefined ? randomUUID() : sha256(String(key)).slice(0, 32),
          isKeyed: key !== undefined,
          path,
          headers: Object.fromEntries(
            PURPOSE_HEADERS.flatMap((name) => (headers[name] ? [[name, String(headers[name])]] : [])),
          ),
          body: JSON.stringify(body ?? null),
        };
        const isStreamed = z.object({ stream: z.literal(true) }).safeParse(body).success;
        await answerModel(reply, isStreamed ? HOLDS[path] : undefined, call.id, () =>
          pass(params.id, query, reply, (target) => doors.ask(target, call)),
        );
      },
    });
  }
}

/** Keeps the connection alive through a pause or a long generation, as the relay does. */
async function answerModel(
  reply: FastifyReply,
  hold: (typeof HOLDS)[string] | undefined,
  id: string,
  ask: () => Promise<Awaited<ReturnType<Doors['ask']>> | null>,
): Promise<void> {
  const { raw } = reply;
  const begin = (status: number, opening: string | undefined): void => {
    reply.hijack();
    const type = opening === undefined ? 'application/json' : 'text/event-stream';
    raw.writeHead(status, { 'content-type': type, 'x-content-type-options': 'nosniff' }).write(opening ?? '');
  };
  const beats = setInterval(() => {
    if (!raw.headersSent) begin(200, hold?.opening.replace('{id}', id));
    raw.write(hold?.beat.replace('{id}', id) ?? '\n');
  }, BEAT_MS);
  try {
    const answer = await ask();
    const isLate = raw.headersSent;
    if (answer && !isLate)
      begin(answer.status, answer.streamed ? hold?.opening.replace('{id}', answer.id) : undefined);
    raw.end((isLate ? answer?.late : undefined) ?? answer?.body);
  } catch (error) {
    if (!raw.headersSent) throw error;
    // It is too late for a status. A broken connection makes the caller ask again, and then it gets one.
    raw.destroy(new Error(messageOf(error)));
  } finally {
    clearInterval(beats);
  }
}
