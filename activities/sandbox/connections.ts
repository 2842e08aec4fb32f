import { RunnerSandbox, type Backend } from './runner-sandbox';
import { SandboxBrokenError, SandboxLostError } from './sandbox';

/** Keeps a sandbox's runners attached from one phase of its trial to the next. */
export class Connections {
  private readonly sandboxes = new Map<string, RunnerSandbox>();

  async open(name: string, backend: () => Promise<Backend>): Promise<RunnerSandbox> {
    const known = this.sandboxes.get(name);
    try {
      await known?.assertAlive();
      if (known) return known;
    } catch (error) {
      // It still has what it saw of its host, and says again that it is broken when it is used.
      if (known && error instanceof SandboxBrokenError) return known;
      if (!(error instanceof SandboxLostError)) throw error;
      // The name may belong to a new sandbox by now.
      this.close(name);
    }
    const made = new RunnerSandbox(await backend());
    const sandbox = this.sandboxes.get(name) ?? made;
    this.sandboxes.set(name, sandbox);
    return sandbox;
  }

  close(name: string): void {
    this.sandboxes.get(name)?.disconnect();
    this.sandboxes.delete(name);
  }

  closeAll(): void {
    for (const name of this.sandboxes.keys()) this.close(name);
  }
}
