import { Deployment, type DeploymentOptions } from '../support/deployment';
import type { Injector } from './inject';
import type { Fault } from './plan';

/** What the sites share whose processes run on this machine, with sandboxes in Docker. */
export abstract class DockerSite extends Deployment {
  readonly stuckMs = 120_000;
  readonly policyUrl: string;

  constructor(options: DeploymentOptions) {
    super(options);
    this.policyUrl = options.policyUrl;
  }

  override async close(evidenceDir?: string): Promise<void> {
    try {
      await this.processes.close();
      if (evidenceDir !== undefined) this.saveEvidence(evidenceDir);
    } finally {
      await super.close();
    }
  }

  protected async killGateway(fault: Fault, injector: Injector): Promise<void> {
    injector.note(fault, this.gateway.name);
    await this.gateway.stop('SIGKILL');
    this.gateway = await this.startGateway();
  }
}
