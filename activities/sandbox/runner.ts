import { randomBytes } from 'node:crypto';
import type { Readable, Writable } from 'node:stream';
import { WorkClock } from '../../system/work-clock';
import { sandboxMark } from './marks';
import { bundledScript, sh } from './shell';

/** `-p` keeps the runner itself from reading BASH_ENV. The script comes on standard input, out of sight of `pkill -f`. */
export const RUNNER_ARGV = ['bash', '-p', '-s'];

/** The size of a piece of output in capture.sh. */
export const PIECE_BYTES = 262_144;

/** A process started with RUNNER_ARGV. */
export interface Channel {
  stdin: Writable;
  stdout: Readable;
  stderr: Readable;
  /** Says that nothing will come until more is written, for a channel that has to ask. */
  idle?(): void;
  /** Disconnects without killing the process. */
  close(): void;
}

export interface RunnerReply {
  status: string;
  details: string[];
  body: Buffer;
}

export interface RequestOptions {
  payload?: Buffer;
  maxReplyBytes: number;
  timeoutMs: number;
  signal?: AbortSignal | undefined;
}

/** The runner exited or went silent. Whether the sandbox is at fault is for the caller to find out. */
export class RunnerGoneError extends Error {
  constructor(
    message: string,
    readonly silent = false,
  ) {
    super(message);
  }
}

/** The way to a sandbox on another machine was cut. That says nothing of the sandbox, or of its command. */
export class CutOffError extends Error {}

const NUL = Buffer.of(0);
const PLUS = '+'.charCodeAt(0);
const SHORT_FIELD_BYTES = 100;
const STATUS_LINE_BYTES = 8192;

/** The worker's end of runner.sh. It takes one request at a time. */
export class Runner {
  private readonly boundary = randomBytes(12).toString('hex');
  private chunks: Buffer[] = [];
  private received = 0;
  private tail = '';
  private stderr = '';
  private pending?: { maxBytes: number; resolve(reply: RunnerReply): void; reject(error: unknown): void };
  closed = false;

  constructor(
    private readonly channel: Channel,
    /** No time limit runs meanwhile. */
    private readonly isStalled?: () => boolean,
  ) {
    channel.stdout.on('data', (chunk: Buffer) => this.receive(chunk));
    channel.stderr.on(
      'data',
      (chunk: Buffer) => (this.stderr = (this.stderr + chunk.toString()).slice(-500)),
    );
    const gone = (): void =>
      this.close(new RunnerGoneError((this.tail + this.stderr).trim().slice(-500) || 'the runner exited'));
    channel.stdout
      .on('close', gone)
      .on('error', (error) => (error instanceof CutOffError ? this.close(error) : gone()));
    channel.stdin.on('error', gone);
  }

  async start(stateDir: string, ownCgroup: boolean, timeoutMs: number): Promise<void> {
    const source = ['process-tree', 'capture', 'runner']
      .map((name) => bundledScript(`sandbox/${name}.sh`))
      .join('');
    const serve = sh`serve ${this.boundary} ${stateDir} ${Number(ownCgroup)} ${sandboxMark(stateDir)}`;
    const reply = await this.exchange(Buffer.from(`${source}${serve}\n`), { maxReplyBytes: 0, timeoutMs });
    if (reply.status === 'done') return;
    this.close();
    throw new RunnerGoneError(reply.details.join(' '));
  }

  request(fields: (string | Buffer)[], options: RequestOptions): Promise<RunnerReply> {
    const parts = [String(fields.length), ...fields].flatMap((field) => {
      const bytes = Buffer.from(field);
      if (bytes.includes(0)) throw new RangeError('A path or variable cannot hold a NUL byte');
      const isShort = bytes.length <= SHORT_FIELD_BYTES && bytes[0] !== PLUS;
      return isShort ? [bytes, NUL] : [Buffer.from(`+${bytes.length}\0`), bytes];
    });
    return this.exchange(Buffer.concat(options.payload ? [...parts, options.payload] : parts), options);
  }

  close(reason: unknown = new RunnerGoneError('the connection was closed')): void {
    if (this.closed) return;
    this.closed = true;
    this.pending?.reject(reason);
    this.channel.close();
  }

  private async exchange(
    bytes: Buffer,
    { maxReplyBytes, timeoutMs, signal }: RequestOptions,
  ): Promise<RunnerReply> {
    signal?.throwIfAborted();
    if (this.closed) throw new RunnerGoneError('the runner exited');
    const abort = (): void => this.close(signal?.reason);
    signal?.addEventListener('abort', abort);
    const clock = new WorkClock(this.isStalled);
    clock.after(timeoutMs, () => this.close(new RunnerGoneError('the sandbox does not answer', true)));
    try {
      return await new Promise<RunnerReply>((resolve, reject) => {
        this.pending = { maxBytes: maxReplyBytes + STATUS_LINE_BYTES, resolve, reject };
        this.channel.stdin.write(bytes);
      });
    } finally {
      this.pending = undefined;
      clock.stop();
      signal?.removeEventListener('abort', abort);
    }
  }

  private receive(chunk: Buffer): void {
    if (!this.pending) return;
    this.chunks.push(chunk);
    this.received += chunk.length;
    if (this.received > this.pending.maxBytes)
      return this.close(new RunnerGoneError('the runner sent too much'));
    // Latin-1 keeps offsets in bytes.
    this.tail = (this.tail + chunk.subarray(-STATUS_LINE_BYTES).toString('latin1')).slice(-STATUS_LINE_BYTES);
    const start = this.tail.lastIndexOf(`\n${this.boundary} `);
    if (start < 0 || !this.tail.endsWith('\n')) return;

    const line = this.tail.slice(start);
    const [, status = '', ...details] = Buffer.from(line, 'latin1').toString().trim().split(' ');
    const body = Buffer.concat(this.chunks, this.received - line.length);
    this.chunks = [];
    this.received = 0;
    this.tail = '';
    this.channel.idle?.();
    this.pending.resolve({ status, details, body });
  }
}
