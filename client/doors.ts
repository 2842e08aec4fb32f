/** Reaches an external agent on its host. A request waits for the sandbox, and follows the trial to another worker. */
import { hostname } from 'node:os';
import { PassThrough, Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { Agent, request, type Dispatcher } from 'undici';
import { z } from 'zod';
import { messageOf } from '../core/errors';
import { GROUP_WORKFLOW } from '../core/names';
import {
  briefingSchema,
  orderDigest,
  outcomeSchema,
  recordedOutcome,
  REFUSALS,
  SandboxError,
  type Briefing,
  type FileRef,
  type Order,
  type Outcome,
} from '../core/orders';
import { isFinal } from '../core/result';
import { DOOR_KEY_HEADER, readDoor, type Door } from '../store/doors';
import { readRequest } from '../store/requests';
import { variable } from '../system/variable';
import { describe, heartbeatAgeMs } from './describe';
import { HostSilentError, HostUnreachableError, NotFoundError } from './errors';
import type { Trials } from './trials';
import { isTemporalOutage } from './waiting';
import { trajectoryNow } from './watching';

const PAUSE_MS = { least: 10, most: 2000 };
/** Temporal is asked at one look in this many. */
const LOOKS_PER_QUESTION = 5;
/** How often a request that has no answer yet checks that its worker has not been replaced. A frozen one never hangs up. */
const CHECKUP_MS = 3000;
/** A worker that heartbeats for this long, and takes no connection, has no route from here. */
const UNREACHABLE_MS = 30_000;
const MAX_REMEMBERED = 20_000;

const refusalSchema = z.object({
  error: z.object({
    message: z.string(),
    code: z.enum(Object.keys(REFUSALS) as SandboxError['code'][]).optional(),
  }),
});
const answerSchema = z.object({
  id: z.string(),
  status: z.int(),
  streamed: z.boolean().optional(),
  body: z.string(),
  late: z.string().optional(),
});
const askedSchema = z.object({ agent: z.object({ name: z.string() }) });

export interface Target {
  id: string;
  /** Which of the task's steps is meant. Without it, whichever is under way or comes next. */
  step?: number | undefined;
  signal: AbortSignal;
}

export interface ModelRequest {
  /** The same id gets the same reply. */
  id: string;
  /** Its caller chose the id, and will repeat it, so it takes over no other call. */
  isKeyed: boolean;
  /** Under `/v1`. */
  path: string;
  headers: Record<string, string>;
  body: string;
}

interface Message {
  method: Dispatcher.HttpMethod;
  path: string;
  query?: object;
  body?: object;
}

type Body = Dispatcher.ResponseData['body'];

/** Asking again may find another worker. */
class Away extends Error {}

export const hasEnded = (error: unknown): boolean => error instanceof SandboxError && error.code === 'ended';

export class Doors {
  private readonly known = new Map<string, Door>();
  private readonly dispatcher = new Agent({ headersTimeout: 0, bodyTimeout: 0 });

  constructor(private readonly trials: Trials) {}

  /** It also shows that the agent's owner is still there. */
  briefing(target: Target): Promise<Briefing> {
    return this.json(target, { method: 'GET', path: '/briefing' }, briefingSchema);
  }

  async run(target: Target, n: number, order: Order): Promise<Outcome> {
    try {
      return await this.json(
        target,
        { method: 'PUT', path: '/commands', query: { n }, body: order },
        outcomeSchema,
      );
    } catch (error) {
      const trajectory = hasEnded(error) ? await trajectoryNow(this.trials, target.id) : null;
      const recorded = recordedOutcome(trajectory?.entries ?? [], n, orderDigest(target.id, order));
      if (recorded) return recorded;
      throw error;
    }
  }

  /** A stream cannot be sent twice, so this throws a HostSilentError if the worker goes meanwhile. */
  async write(target: Target, file: FileRef, bytes: Readable): Promise<void> {
    let isSent = false;
    // Apart from `bytes`, so that its own error can be told from the connection's.
    const body = new PassThrough().on('error', () => undefined);
    const failed = new AbortController();
    bytes.on('error', (error) => failed.abort(error)).pipe(body);
    const until = { ...target, signal: AbortSignal.any([target.signal, failed.signal]) };
    try {
      await this.briefing(until);
      await this.atDoor(until, async (door) => {
        if (isSent) throw new HostSilentError("The trial's worker was interrupted. Send the file again.");
        isSent = true;
        await (await this.send(until, door, { method: 'PUT', path: '/files', query: file, body })).dump();
      });
    } catch (error) {
      throw failed.signal.aborted ? failed.signal.reason : error;
    } finally {
      bytes.unpipe(body);
    }
  }

  read(target: Target, file: FileRef): Promise<Readable> {
    return this.atDoor(target, (door) =>
      this.send(target, door, { method: 'GET', path: '/files', query: file }),
    );
  }

  ask(target: Target, call: ModelRequest): Promise<z.output<typeof answerSchema>> {
    return this.json(target, { method: 'POST', path: '/model', body: call }, answerSchema);
  }

  /** Returns once the agent has ended the step, in this way or another, and no crash can undo that. */
  async submit(target: Target): Promise<void> {
    const pinned = { ...target };
    await this.atDoor(pinned, async (door) => {
      pinned.step = door.step;
      await (await this.send(pinned, door, { method: 'POST', path: '/submit' })).dump();
      throw new Away();
    }).catch((error: unknown) => {
      if (!hasEnded(error)) throw error;
    });
  }

  close(): Promise<void> {
    return this.dispatcher.destroy();
  }

  private json<S extends z.ZodType>(target: Target, message: Message, schema: S): Promise<z.output<S>> {
    return this.atDoor(target, async (door) => {
      const body = await this.send(target, door, message);
      return schema.parse(
        await body.json().catch((cause: unknown) => Promise.reject(new Away(messageOf(cause)))),
      );
    });
  }

  private async atDoor<T>(target: Target, use: (door: Door) => Promise<T>): Promise<T> {
    const { id, signal } = target;
    const startedAt = Date.now();
    let refused: { key: string | undefined; since: number } | undefined;
    for (let look = 0; ; look++) {
      const remembered = this.known.get(id);
      const door = remembered ?? (await readDoor(this.trials.store, id));
      const isPast = door && (target.step ?? door.steps - 1) < door.step + Number(!door.open);
      if (isPast) throw ended(id, door.open ? 'a later step has begun' : (door.ending ?? ''));
      if (!remembered && look % LOOKS_PER_QUESTION === 0) await this.assertLive(id, door);
      let why = 'it has not begun';
      if (door?.open && door.step === (target.step ?? door.step)) {
        try {
          this.remember(id, door);
          return await use(door);
        } catch (error) {
          if (error instanceof HostUnreachableError) this.known.delete(id);
          if (!(error instanceof Away)) throw error;
          why = error.message;
          if (refused?.key !== door.open.key) refused = { key: door.open.key, since: Date.now() };
        }
      }
      this.known.delete(id);
      signal.throwIfAborted();
      if (
        refused &&
        Date.now() - refused.since > UNREACHABLE_MS &&
        door?.open &&
        refused.key === door.open.key
      )
        await this.assertNotCutOff(id, door.open.url, why);
      const pauseMs = Math.min(Math.max((Date.now() - startedAt) / 10, PAUSE_MS.least), PAUSE_MS.most);
      await sleep(pauseMs, undefined, { signal });
    }
  }

  private remember(id: string, door: Door): void {
    if (this.known.size >= MAX_REMEMBERED) this.known.clear();
    this.known.set(id, door);
  }

  /** A sandbox goes on while Temporal is away, so an outage is no reason to stop. */
  private async assertLive(id: string, door: Door | null): Promise<void> {
    const asked = door
      ? undefined
      : askedSchema.safeParse((await readRequest(this.trials.store, id))?.request).data;
    if (asked && asked.agent.name !== 'external')
      throw new SandboxError(
        'conflict',
        `The agent of "${id}" is ${asked.agent.name}. Only "external" takes this request.`,
      );
    const trial = await this.trials.get(id).catch(async (error: unknown) => {
      if (isTemporalOutage(error)) return;
      // A group starts its members a moment after it has begun.
      const group =
        error instanceof NotFoundError && (await describe(this.trials.client, id.replace(/\.\d+$/, '')));
      if (
        !group ||
        group.type !== GROUP_WORKFLOW ||
        group.workflowId === id ||
        group.status.name !== 'RUNNING'
      )
        throw error;
    });
    if (trial && isFinal(trial))
      throw ended(
        id,
        `it is ${trial.status}${trial.error ? `: ${trial.error.message}` : ''}${trial.abort_reason ? `. ${trial.abort_reason}` : ''}`,
      );
  }

  private async assertNotCutOff(id: string, url: string, why: string): Promise<void> {
    const description = await describe(this.trials.client, id).catch(() => null);
    if (description && heartbeatAgeMs(description) < UNREACHABLE_MS / 2)
      throw new HostUnreachableError(
        `The trial's worker is running, but ${url} does not answer (${why}). Check its --loop-host and --loop-url.`,
      );
  }

  private async send(
    { id, signal }: Target,
    { open }: Door,
    { method, path, query, body }: Message,
  ): Promise<Body> {
    if (!open) throw new Away();
    if (open.machine !== undefined && open.machine !== hostname())
      throw new HostUnreachableError(
        `The trial's worker, on ${open.machine}, takes commands only from its own machine. Start it with --loop-host.`,
      );
    const [token, replaced, isStream] = [
      variable('TRIALFLOW_TOKEN'),
      new AbortController(),
      body instanceof Readable,
    ];
    const checkups = setInterval(() => {
      readDoor(this.trials.store, id)
        .then(async (now) =>
          now?.open && now.open.key !== open.key ? replaced.abort() : this.assertLive(id, now),
        )
        .catch((error: unknown) => hasEnded(error) && replaced.abort());
    }, CHECKUP_MS).unref();
    const abort = (): void => replaced.abort();
    const stopWatching = (): void => {
      clearInterval(checkups);
      signal.removeEventListener('abort', abort);
    };
    if (signal.aborted) abort();
    signal.addEventListener('abort', abort);
    const response = await request(open.url + path, {
      ...{ dispatcher: this.dispatcher, method, signal: replaced.signal },
      query: Object.fromEntries(Object.entries(query ?? {}).filter(([, value]) => value !== undefined)),
      headers: {
        [DOOR_KEY_HEADER]: open.key,
        ...(token !== undefined && { authorization: `Bearer ${token}` }),
        ...(body && { 'content-type': isStream ? 'application/octet-stream' : 'application/json' }),
      },
      body: body instanceof Readable ? body : body && JSON.stringify(body),
    }).catch((error: unknown) => {
      stopWatching();
      throw new Away(messageOf(error));
    });
    response.body.once('close', stopWatching);
    if (response.statusCode === 200) return response.body;

    const { error } = refusalSchema.safeParse(await response.body.json().catch(() => null)).data ?? {};
    if (error?.code) throw new SandboxError(error.code, error.message);
    if (error && [401, 403].includes(response.statusCode))
      throw new HostUnreachableError(
        `The trial's worker refuses this process. Give both the same TRIALFLOW_TOKEN.`,
      );
    throw new Away(`it answered ${response.statusCode}`);
  }
}

const ended = (id: string, how: string): SandboxError =>
  new SandboxError('ended', `The agent of "${id}" has ended (${how}).`);
