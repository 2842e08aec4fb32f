/** A shell in a pod, over one WebSocket. The client's own streams have no back-pressure, and take a cut for an end. */
import { randomBytes } from 'node:crypto';
import { PassThrough, Writable } from 'node:stream';
import type { WebSocket } from 'ws';
import { z } from 'zod';
import { messageOf } from '../../../core/errors';
import { jsonOrNull } from '../../../core/parse';
import { WorkClock } from '../../../system/work-clock';
import { CutOffError, RUNNER_ARGV, RunnerGoneError, type Channel } from '../runner';
import type { Cluster } from './cluster';
import { CONTAINER } from './manifest';

/** The first byte of each message. */
const STREAM = { stdin: 0, stdout: 1, stderr: 2, status: 3, close: 255 };
/** Proxies close a silent connection, and containerd does not count a ping. */
const KEEPALIVE_MS = 20_000;
/** After which the node is asked, and for which the shell must stay silent once the node has answered. */
const HELLO_MS = 10_000;
const FRAME_BYTES = 2 ** 20;

const statusSchema = z.object({
  status: z.string(),
  reason: z.string().optional(),
  message: z.string().default(''),
});

/** The runtime reached a running container, which could not start the shell. */
const REFUSED = /OCI runtime exec failed(?!.*stopped)/s;

export interface Witness {
  /** Whether the kubelet and the runtime answer, which they do whatever the sandbox does. */
  nodeAnswers(): Promise<boolean>;
  /** The API server also reports success when it loses the node, so a shell that means to end must exit with another code. */
  isSuccessACut(): boolean;
  /** The sandbox has said something. */
  heard(): void;
}

export class Exec implements Channel {
  readonly stdout = new PassThrough();
  readonly stderr = new PassThrough();
  readonly stdin = new Writable({
    write: (chunk: Buffer, _encoding, done) => {
      for (let at = 0; at < chunk.length; at += FRAME_BYTES) {
        const piece = chunk.subarray(at, at + FRAME_BYTES);
        // A failure shows as the connection's end, which says more.
        this.send(STREAM.stdin, piece, at + FRAME_BYTES < chunk.length ? undefined : () => done());
      }
      if (chunk.length === 0) done();
    },
    final: (done) => this.send(STREAM.close, Buffer.of(STREAM.stdin), () => done()),
  });
  /** Gives what ended the connection, unless the shell exited or this end closed it. */
  readonly ended: Promise<Error | undefined>;
  private end!: (error?: Error) => void;
  private socket?: WebSocket;
  private isOver = false;
  /** Until the shell has said it. What comes before is noise from its start. */
  private hello?: { word: string; heard: Buffer; resolve: () => void };

  private constructor(private readonly witness: Witness) {
    this.ended = new Promise((resolve) => (this.end = resolve));
    // Whoever reads it hears of a cut. Until then, nobody needs to.
    this.stdout.on('error', () => undefined);
  }

  /**
   * Resolves once the shell has answered, since the API server accepts a connection before it has reached the node.
   * Throws a RunnerGoneError if the sandbox refuses, and a CutOffError if it was not reached.
   */
  static async open(cluster: Cluster, pod: string, witness: Witness): Promise<Exec> {
    const exec = new Exec(witness);
    const word = randomBytes(8).toString('hex');
    const greeted = new Promise<void>((resolve) => (exec.hello = { word, heard: Buffer.alloc(0), resolve }));
    const clock = new WorkClock();
    clock.after(HELLO_MS, () => void exec.explainSilence());
    exec.connect(cluster, pod).then(
      () => exec.stdin.write(`cd /; unset OLDPWD; printf ${word}\n`),
      (error: unknown) => exec.close(new CutOffError(messageOf(error))),
    );
    const failure = await Promise.race([greeted, exec.ended]).finally(() => clock.stop());
    if (!exec.hello) return exec;
    throw (
      failure ?? new RunnerGoneError(String(exec.stderr.read() ?? 'bash exited as it started').slice(-500))
    );
  }

  close(error?: Error): void {
    if (this.isOver) return;
    this.isOver = true;
    this.socket?.terminate();
    this.stderr.end();
    if (error) this.stdout.destroy(error);
    else this.stdout.end();
    this.end(error);
  }

  private async explainSilence(): Promise<void> {
    const isReached = this.socket !== undefined && (await this.witness.nodeAnswers());
    if (isReached) await new Promise<void>((resolve) => new WorkClock().after(HELLO_MS, resolve));
    if (!this.hello) return;
    this.close(
      isReached
        ? new RunnerGoneError('the sandbox does not answer', true)
        : new CutOffError('its node does not answer'),
    );
  }

  private async connect({ client, config, namespace }: Cluster, pod: string): Promise<void> {
    // The streams only say which to ask for. Messages are read and written here.
    const unused = new PassThrough();
    const asked = new client.Exec(config);
    const socket = await asked.exec(
      namespace,
      pod,
      CONTAINER.sandbox,
      RUNNER_ARGV,
      unused,
      unused,
      new PassThrough(),
      false,
    );
    socket.onmessage = null;
    if (this.isOver) return socket.terminate();
    this.socket = socket;
    let isHeard = true;
    const keepalive = setInterval(() => {
      // The server answers no ping while either end is holding the other back.
      if (!isHeard && !socket.isPaused && this.stdin.writableLength === 0) return socket.terminate();
      isHeard = false;
      socket.ping();
      this.send(STREAM.stdin, Buffer.alloc(0));
    }, KEEPALIVE_MS).unref();
    socket.on('pong', () => (isHeard = true));
    socket.on('message', (message: Buffer) => {
      isHeard = true;
      if (!this.isOver) this.receive(message[0], message.subarray(1));
    });
    socket.on('close', () => {
      clearInterval(keepalive);
      this.close(new CutOffError('the connection to the sandbox was cut'));
    });
    this.stdout.on('drain', () => socket.resume());
  }

  private send(stream: number, bytes: Buffer, sent?: () => void): void {
    if (this.socket) this.socket.send(Buffer.concat([Buffer.of(stream), bytes]), () => sent?.());
    else sent?.();
  }

  private receive(stream: number | undefined, bytes: Buffer): void {
    if (bytes.length === 0) return;
    if (stream === STREAM.stderr && !this.stderr.writableNeedDrain) this.stderr.write(bytes);
    if (stream === STREAM.status) this.finish(bytes);
    if (stream !== STREAM.stdout) return;
    this.witness.heard();
    if (!this.hello) {
      if (!this.stdout.write(bytes)) this.socket?.pause();
      return;
    }
    const { word, heard, resolve } = this.hello;
    this.hello.heard = Buffer.concat([heard, bytes]).subarray(-word.length);
    if (this.hello.heard.toString() !== word) return;
    this.hello = undefined;
    resolve();
  }

  private finish(bytes: Buffer): void {
    const status = statusSchema.safeParse(jsonOrNull(bytes.toString())).data;
    if (!status) return this.close(new CutOffError(bytes.toString()));
    if (status.reason === 'NonZeroExitCode') return this.close();
    if (status.status === 'Success')
      return this.close(
        this.witness.isSuccessACut() ? new CutOffError('the connection to its node was cut') : undefined,
      );
    const isRefused = this.hello && REFUSED.test(status.message);
    this.close(isRefused ? new RunnerGoneError(status.message) : new CutOffError(status.message));
  }
}
