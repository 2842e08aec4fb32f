import { randomUUID } from 'node:crypto';
import { posix } from 'node:path';
import { MAX_SECONDS } from '../../../core/deadlines';
import { isRootless } from '../overlay/launcher';
import type { Command, Sandbox } from '../sandbox';
import { bundledScript, quoteAll, sh } from '../shell';
import { expand, InstructionError, jsonWords, splitWords, substitute, type Instruction } from './dockerfile';
import type { Image } from '../overlay/image';

/** Docker's client hands these to every build. */
const PROXY_VARIABLE = /^(https?|ftp|all|no)_proxy$/i;

/** The arguments that an ARG declares, given the values that they have already. */
export function declared({ text }: Instruction, known: Record<string, string>): Record<string, string> {
  const pairs = splitWords(text).flatMap((word) => {
    const [name = '', value] = word.split(/=(.*)/s);
    const given = value === undefined ? known[name] : expand(value, known);
    return given === undefined ? [] : [[name, given] as const];
  });
  return Object.fromEntries(pairs);
}

export interface BuildInputs {
  /** The ARGs before FROM. */
  globals: Record<string, string>;
  /** Where the sandbox sees the build's context, under "", and each image that a COPY names. */
  sources: Map<string, string>;
  signal: AbortSignal;
}

/** Carries out the instructions after FROM in a sandbox, whose overlay then holds the result. */
export class Build {
  readonly image: Image;
  private readonly args: Record<string, string> = {};
  private shell = ['/bin/sh', '-c'];

  constructor(
    private readonly sandbox: Sandbox,
    base: Image,
    private readonly inputs: BuildInputs,
  ) {
    this.image = structuredClone(base);
  }

  async apply(instruction: Instruction): Promise<void> {
    const { name, text } = instruction;
    const { image, variables } = this;
    if (name === 'RUN') await this.run(instruction);
    if (name === 'COPY' || name === 'ADD') await this.copy(instruction);
    if (name === 'ENV') Object.assign(image.env, this.assignments(text));
    if (name === 'ARG')
      Object.assign(this.args, declared(instruction, { ...this.inputs.globals, ...variables }));
    if (name === 'USER') image.user = expand(text, variables);
    if (name === 'ENTRYPOINT') image.entrypoint = jsonWords(text) ?? [...this.shell, text];
    if (name === 'SHELL') this.shell = jsonWords(text) ?? fail('SHELL takes a JSON list');
    if (name === 'WORKDIR') {
      image.workdir = posix.resolve(image.workdir, expand(text, variables));
      await this.execute(sh`mkdir -p -- ${image.workdir}`);
    }
  }

  private get variables(): Record<string, string> {
    return { ...this.args, ...this.image.env };
  }

  private assignments(text: string): Record<string, string> {
    const words = splitWords(text);
    const [first = ''] = words;
    if (!first.includes('=')) return { [first]: expand(text.slice(first.length).trim(), this.variables) };
    const pairs = words.map((word) => {
      const [name = '', value = fail(`${word} has no "="`)] = word.split(/=(.*)/s);
      return [expand(name, this.variables), expand(value, this.variables)] as const;
    });
    return Object.fromEntries(pairs);
  }

  private async run({ text, heredocs }: Instruction): Promise<void> {
    const [only] = heredocs;
    let argv = jsonWords(text) ?? [
      ...this.shell,
      [text, ...heredocs.map(({ body, name }) => body + name)].join('\n'),
    ];
    if (only && splitWords(text).length === 1) {
      argv = [...this.shell, only.body];
      if (only.body.startsWith('#!')) {
        const script = await this.stage('script', only.body);
        await this.execute(sh`chmod 755 ${script}`);
        argv = [script];
      }
    }
    const proxies = Object.entries(process.env).filter(([name]) => PROXY_VARIABLE.test(name));
    const env = Object.entries({ ...Object.fromEntries(proxies), ...this.variables });
    const words = ['env', ...env.map(([name, value]) => `${name}=${value}`), ...argv];
    await this.execute(`exec ${quoteAll(words)}`, {
      cwd: this.image.workdir,
      user: this.image.user || '0',
    });
  }

  private async copy({ name, flags, text, heredocs }: Instruction): Promise<void> {
    const { variables } = this;
    const words = (jsonWords(text) ?? splitWords(text)).filter((word) => !word.startsWith('<<'));
    const paths = words.map((word) => expand(word, variables));
    const target = paths.pop();
    if (target === undefined || paths.length + heredocs.length === 0)
      fail('it needs a source and a destination');
    const to = posix.resolve(this.image.workdir, target) + (/(^|\/)\.?$/.test(target) ? '/' : '');
    // Without root there is one user, who owns everything.
    const owner = isRootless() ? '' : expand(flags.chown ?? '', variables);
    const copy = (from: string, patterns: string[]): Promise<void> => {
      const args = [from, to, owner, flags.chmod ?? '', name === 'ADD' ? 'unpack' : '', ...patterns];
      return this.execute(`${bundledScript('sandbox/rootfs/copy.sh')}copy ${quoteAll(args)}`);
    };
    // As in Docker, ".." cannot lead out of the context.
    const patterns = paths.map((path) => posix.resolve('/', path).slice(1) || '.');
    if (patterns.length > 0) await copy(this.inputs.sources.get(flags.from ?? '') ?? '', patterns);
    for (const { name: file, body, literal } of heredocs)
      await copy(posix.dirname(await this.stage(file, literal ? body : substitute(body, variables))), [file]);
  }

  private async stage(name: string, content: string): Promise<string> {
    const dir = `${this.sandbox.paths.state}/${randomUUID()}`;
    await this.execute(sh`mkdir ${dir}`);
    await this.sandbox.writeFile(`${dir}/${name}`, Buffer.from(content));
    return `${dir}/${name}`;
  }

  /** The signal carries the build's time limit. */
  private async execute(script: string, options: Partial<Command> = {}): Promise<void> {
    const { returncode, output } = await this.sandbox.run({
      id: randomUUID(),
      script,
      cwd: '/',
      user: '0',
      timeoutMs: 1000 * MAX_SECONDS,
      signal: this.inputs.signal,
      ...options,
    });
    if (returncode !== 0) fail(`it exited with ${returncode}\n${output.trim().slice(-1000)}`);
  }
}

function fail(reason: string): never {
  throw new InstructionError(reason);
}
