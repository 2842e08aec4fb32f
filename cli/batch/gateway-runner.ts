/** Runs trials on a deployment, over HTTP. Each result is copied to this command's store, where resuming and reports find it. */
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { jsonOrNull } from '../../core/parse';
import { clip, InputError, messageOf, rootCause } from '../../core/errors';
import { withoutLaterDefaults } from '../../core/identity';
import { GROUP_LABEL, RUN_LABEL } from '../../core/names';
import { parseInput } from '../../core/parse';
import {
  pendingTrialSchema,
  trialResultSchema,
  type PendingTrial,
  type TrialResult,
} from '../../core/result';
import { storedRequestSchema, type StoredRequest } from '../../store/requests';
import { FILE, writeResult, type Store } from '../../store/store';
import { variable } from '../../system/variable';
import { GatewayTasks } from './gateway-tasks';
import type { Sample } from './plan';
import type { Runner } from './runner';

const CANCEL_MS = 10_000;
const UPLOAD_MS = 3_600_000;
const WAIT_SEC = 50;
const RETRY_MS = 1000;
const TRANSIENT = [429, 502, 503, 504];
/** By route. */
const COPIED = {
  trajectory: FILE.trajectory,
  patch: FILE.finalPatch,
  verifier: 'verifier/test-stdout.txt',
  request: FILE.request,
};

const errorSchema = z.object({ error: z.object({ message: z.string() }) });
const stateSchema = z.union([trialResultSchema.loose(), pendingTrialSchema]);

interface Answer {
  status: number;
  bytes: Buffer;
}

export class GatewayRunner implements Runner {
  readonly window = 512;
  readonly heir = 'The deployment goes on with';
  private readonly url: string;
  private readonly tasks = new GatewayTasks(async (method, path, tar, signal) => {
    const answer = await this.send(method, path, tar, signal);
    return { status: answer.status, read: (schema) => this.json(answer, schema) };
  });
  private hasAnswered = false;
  private trouble: string | undefined;

  constructor(
    url: string,
    private readonly run: string,
    private readonly store: Store,
  ) {
    this.url = url.replace(/(\/(v1|ui))?\/*$/, '');
  }

  /** Throws if the gateway is not there, or refuses the token. */
  async check(): Promise<void> {
    this.json(
      await this.send('GET', 'trials?limit=1&status=running'),
      z.object({ trials: z.array(z.unknown()) }),
    );
  }

  async requestOf(id: string): Promise<StoredRequest> {
    return this.json(await this.send('GET', `trials/${id}/request`), storedRequestSchema);
  }

  async submit(id: string, { group, job: { spec, upload } }: Sample, signal: AbortSignal): Promise<boolean> {
    const uploaded = upload === undefined ? undefined : await this.tasks.nameOf(upload, signal);
    const request = {
      ...withoutLaterDefaults(spec),
      task: uploaded ?? spec.task,
      labels: { ...spec.labels, [RUN_LABEL]: this.run, [GROUP_LABEL]: group },
    };
    const answer = await this.send('PUT', `trials/${id}`, request, signal);
    // An earlier command of this run began the trial, and its task has been edited since.
    if (uploaded !== undefined && answer.status === 409) return false;
    this.json(answer, stateSchema);
    return answer.status === 201;
  }

  async result(id: string, { group, job }: Sample, signal: AbortSignal): Promise<TrialResult> {
    for (;;) {
      const state = this.json(
        await this.send('GET', `trials/${id}?wait=${WAIT_SEC}`, undefined, signal),
        stateSchema,
      );
      if (!('finished_at' in state)) continue;
      // The deployment knows an uploaded task only by its digest.
      const result = { ...state, task: job.spec.task, group };
      // The store may be the deployment's own.
      if (await this.store.has(id, FILE.result)) return result;
      for (const [route, file] of Object.entries(COPIED)) {
        const { status, bytes } = await this.send('GET', `trials/${id}/${route}`, undefined, signal);
        if (status === 200) await this.store.put(id, file, bytes);
      }
      await writeResult(this.store, result);
      return result;
    }
  }

  async cancel(id: string): Promise<void> {
    const answer = await this.send('DELETE', `trials/${id}`, undefined, AbortSignal.timeout(CANCEL_MS));
    // The gateway remembers a cancel that comes before its trial.
    if (answer.status !== 404) this.json(answer, stateSchema);
  }

  async look(open: Set<string>): Promise<{ running: PendingTrial[]; notice: string | undefined }> {
    const path = `trials?status=running&label=${RUN_LABEL}=${this.run}&limit=${this.window}`;
    const answer = await this.attempt('GET', path).catch(() => undefined);
    const listed =
      answer?.status === 200
        ? this.json(answer, z.object({ trials: z.array(pendingTrialSchema) })).trials
        : [];
    return { running: listed.filter(({ id }) => open.has(id)), notice: this.trouble };
  }

  private json<S extends z.ZodType>({ status, bytes }: Answer, schema: S): z.output<S> {
    const body = jsonOrNull(bytes.toString());
    if (status < 300) return parseInput(schema, body, `${this.url} does not answer as a trialflow gateway`);
    throw new InputError(
      `${this.url} answered ${status}: ${errorSchema.safeParse(body).data?.error.message ?? clip(bytes.toString(), 200)}`,
    );
  }

  private async attempt(method: string, path: string, body?: object, signal?: AbortSignal): Promise<Answer> {
    const token = variable('TRIALFLOW_TOKEN');
    const response = await fetch(`${this.url}/v1/${path}`, {
      method,
      headers: {
        'content-type': body instanceof Blob ? 'application/x-tar' : 'application/json',
        ...(token !== undefined && { authorization: `Bearer ${token}` }),
      },
      body: body instanceof Blob ? body : JSON.stringify(body),
      signal: AbortSignal.any([
        AbortSignal.timeout(body instanceof Blob ? UPLOAD_MS : 2000 * WAIT_SEC),
        ...(signal ? [signal] : []),
      ]),
    });
    return { status: response.status, bytes: Buffer.from(await response.arrayBuffer()) };
  }

  /** Every request is safe to send again, so a gateway that has answered once is waited for. */
  private async send(method: string, path: string, body?: object, signal?: AbortSignal): Promise<Answer> {
    for (; ; await sleep(RETRY_MS, undefined, { signal })) {
      const answer = await this.attempt(method, path, body, signal).catch((error: unknown) =>
        messageOf(rootCause(error)),
      );
      signal?.throwIfAborted();
      if (typeof answer !== 'string' && !TRANSIENT.includes(answer.status)) {
        [this.hasAnswered, this.trouble] = [true, undefined];
        return answer;
      }
      const why = typeof answer === 'string' ? answer : clip(answer.bytes.toString(), 200);
      if (!this.hasAnswered)
        throw new InputError(`Cannot reach the gateway ${this.url}: ${why}. Check --url.`);
      this.trouble ??= `Waiting for the gateway: ${why}`;
    }
  }
}
