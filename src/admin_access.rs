//! The commands of `tuneryd admin` that give and take access.

use anyhow::Context;
use clap::Subcommand;
use tunery_service::{
    Database,
    access::{
        DEFAULT_PROJECT, Role,
        keys::NewApiKey,
        members::NewMember,
        users::{NewUser, UserChanges},
    },
    audit::Actor::Operator,
    clusters::Rotation,
    wire::Timestamp,
};

use crate::{admin::name_of, console};

#[derive(Subcommand)]
pub enum AccessAction {
    /// Create an API key that belongs to no user, and print it.
    CreateKey {
        name: String,
        #[arg(long, default_value = DEFAULT_PROJECT)]
        project: String,
        /// viewer, member (the default) or owner.
        #[arg(long, value_parser = name_of::<Role>)]
        role: Option<Role>,
        /// Make it an owner of every project, which also manages users and clusters.
        #[arg(long, conflicts_with = "role")]
        instance_admin: bool,
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..=3650))]
        expires_in_days: Option<u32>,
    },
    /// Create a user, and print the link that sets their password.
    CreateUser {
        email: String,
        #[arg(long)]
        name: Option<String>,
        #[arg(long)]
        instance_admin: bool,
    },
    /// Add a user to a project.
    AddMember {
        project: String,
        user: String,
        /// viewer, member or owner.
        #[arg(long, default_value = "member", value_parser = name_of::<Role>)]
        role: Role,
    },
    /// Print a one-time link that sets a user's password.
    ResetPassword { user: String },
    /// Print a one-time link that signs a user in.
    SignInLink { user: String },
    /// Forget how a user signs in, and end their sessions and keys.
    ResetSignIn { user: String },
    /// End a user's sessions and keys, and keep them out.
    DisableUser {
        user: String,
        /// Even if that leaves a project without an owner.
        #[arg(long)]
        force: bool,
    },
    /// Let a disabled user sign in again.
    EnableUser { user: String },
    /// Print a new token for a cluster's worker.
    RotateClusterToken {
        cluster: String,
        /// For how long earlier tokens still work. A day, unless given.
        #[arg(long)]
        overlap_seconds: Option<u32>,
        /// End earlier tokens at once.
        #[arg(long, conflicts_with = "overlap_seconds")]
        now: bool,
    },
}

pub async fn run(database: &Database, action: AccessAction) -> anyhow::Result<()> {
    let change =
        async |user: String, changes| database.change_user(Operator, &user, &changes).await.map(drop);
    let secret = match action {
        AccessAction::CreateKey { name, project, role, instance_admin, expires_in_days } => {
            let expires_at =
                expires_in_days.map(|days| Timestamp::now().0.timestamp() as u32 + days * 86_400);
            let new = NewApiKey { name, project_id: Some(project), role, instance_admin, expires_at };
            database.create_key_as_operator(&new).await?.value.context("a new key has a value")?
        }
        AccessAction::CreateUser { email, name, instance_admin } => {
            let user = database.create_user(Operator, &NewUser { email, name, instance_admin }).await?;
            user.link.context("a new user has a link")?
        }
        AccessAction::ResetPassword { user } => database.create_password_link(Operator, &user).await?.url,
        AccessAction::SignInLink { user } => database.create_sign_in_link(Operator, &user).await?.url,
        AccessAction::RotateClusterToken { cluster, overlap_seconds, now } => {
            let rotation = Rotation { overlap_seconds: now.then_some(0).or(overlap_seconds) };
            database.rotate_cluster_token(Operator, &cluster, &rotation).await?.token
        }
        AccessAction::AddMember { project, user, role } => {
            let project = database.find_project(&project).await?;
            return Ok(database
                .add_member(Operator, &project.id, &NewMember { user, role })
                .await
                .map(drop)?);
        }
        AccessAction::ResetSignIn { user } => {
            return Ok(change(user, UserChanges { reset_sign_in: true, ..Default::default() }).await?);
        }
        AccessAction::DisableUser { user, force } => {
            return Ok(change(user, UserChanges { disabled: Some(true), force, ..Default::default() }).await?);
        }
        AccessAction::EnableUser { user } => {
            return Ok(change(user, UserChanges { disabled: Some(false), ..Default::default() }).await?);
        }
    };
    console::print(secret.expose())?;
    Ok(())
}
